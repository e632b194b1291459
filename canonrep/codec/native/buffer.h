// A NumPy array's memory, read in place: any stride, alignment and byte order.
#pragma once

#include "base.h"

namespace canonrep {

struct Half {
  uint16_t bits;
};
struct Boolean {
  uint8_t byte;
};

class Buffer {
 public:
  Py_buffer view = {};

  Buffer() {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view); }

  bool open(PyObject* array) {
    if (PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO) < 0) return false;
    const char* format = view.format;
    swapped_ = *format == '>' || *format == '!';
    code_ = format[std::strspn(format, "@=<>!")];
    return true;
  }

  // Calls `visit` with a value of the elements' type, and returns what it does.
  template <class Visit>
  char* with_type(Visit visit) const {
    auto by_size = [&](auto one, auto two, auto four, auto eight) {
      Py_ssize_t size = view.itemsize;
      return size == 8   ? visit(eight)
             : size == 4 ? visit(four)
             : size == 2 ? visit(two)
                         : visit(one);
    };
    Py_ssize_t size = view.itemsize;
    if (view.ndim > 0 && code_ && (size == 1 || size == 2 || size == 4 || size == 8)) {
      if (std::strchr("bhilq", code_)) return by_size(int8_t{}, int16_t{}, int32_t{}, int64_t{});
      if (std::strchr("BHILQ", code_))
        return by_size(uint8_t{}, uint16_t{}, uint32_t{}, uint64_t{});
      if (std::strchr("?efdg", code_)) return by_size(Boolean{}, Half{}, float{}, double{});
    }
    PyErr_Format(PyExc_TypeError, "cannot read a buffer of the format '%s'", view.format);
    return nullptr;
  }

  bool swapped() const { return swapped_; }

  template <class T>
  static INLINE T read(const char* from, bool swapped) {
    if (LIKELY(!swapped)) return load<T>(from);
    char bytes[sizeof(T)];
    std::reverse_copy(from, from + sizeof(T), bytes);
    return load<T>(bytes);
  }

 private:
  bool swapped_ = false;
  char code_ = 0;
};

INLINE double widen(Half half) {
  uint64_t exponent = half.bits >> 10 & 31, fraction = half.bits & 1023;
  uint64_t bits = (exponent == 31 ? 2047 : exponent + 1008) << 52 | fraction << 42;
  double size = exponent ? load<double>(&bits) : double(fraction) * 0x1p-24;
  return half.bits >> 15 ? -size : size;
}

}  // namespace canonrep
