// Calls one function of a shared library on buffers in a file, for test_other_machines.py.
//
//   driver LIBRARY FUNCTION FILE ARGUMENT...
//
// An ARGUMENT is an integer, @OFFSET for a pointer into FILE, or rNUMBER for the function's only double.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <utility>

constexpr int MAX_INTEGER_ARGUMENTS = 32;

// On AArch64, a double is passed in a floating-point register whatever its position, and extra arguments are ignored.
template <size_t... INDEX>
void call_function(void* function, double real_argument, const int64_t* integers, std::index_sequence<INDEX...>) {
  using Signature = void (*)(double, decltype(int64_t(INDEX))...);
  reinterpret_cast<Signature>(function)(real_argument, integers[INDEX]...);
}

int main(int argc, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  void* function = dlsym(library, argv[2]);
  const int file = open(argv[3], O_RDWR);
  const off_t file_size = lseek(file, 0, SEEK_END);
  char* memory = (char*)mmap(nullptr, file_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);

  int64_t integers[MAX_INTEGER_ARGUMENTS] = {};
  int integer_count = 0;
  double real_argument = 0;
  for (int i = 4; i < argc; ++i) {
    const char* argument = argv[i];
    if (argument[0] == 'r') {
      real_argument = atof(argument + 1);
    } else if (argument[0] == '@') {
      integers[integer_count++] = int64_t(memory + atoll(argument + 1));
    } else {
      integers[integer_count++] = atoll(argument);
    }
  }
  call_function(function, real_argument, integers, std::make_index_sequence<MAX_INTEGER_ARGUMENTS>{});
}
