// Declares the entry points, of which each build compiles a few; see backends/cpp/units.py.
#pragma once

// `#define SELECT_name SELECTED` makes `name` an ordinary function. The others are inline, so the compiler checks them
// but generates their code only if they are called.
#define EXPORT(name) extern "C" GET_SPECIFIER(SELECT_##name) void name

// An entry point that exists only on some processors. Every build exports has_name.
#define EXPORT_OPTIONAL(name)              \
  extern "C" const bool has_##name = true; \
  EXPORT(name)

// SELECTED expands to two empty arguments, which displace `inline` from the second position.
#define SELECTED ,
#define GET_SPECIFIER(selection) GET_SECOND_ARGUMENT(selection, inline, )
#define GET_SECOND_ARGUMENT(first, second, ...) second
