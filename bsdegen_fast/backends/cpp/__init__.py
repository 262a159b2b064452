"""The C++ backend: ctypes bindings of the libraries in csrc/."""
