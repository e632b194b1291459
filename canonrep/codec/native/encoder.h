// Walks a value and writes it. JSON's own types and their subclasses are written here; for
// anything else the Python `Policy` returns a replacement or raises.
//
// Python code can change or free any container, so a reference is taken to a value before any
// runs, and a list's length and items are read afresh for each element.
#pragma once

#include "buffer.h"
#include "numbers.h"
#include "shapes.h"
#include "writer.h"

namespace canonrep {

template <Profile P>
class Encoder : Writer {
 public:
  Encoder(const Seam& seam, Py_ssize_t limit, PyObject* policy, int max_depth, bool redacts)
      : Writer(seam, limit - (P == Profile::python), policy, max_depth), redacts_(redacts) {}

  Ref document(PyObject* root) {
    char* out = value(output_.at(0), root);
    if (!out || !report_unlisted()) return Ref();
    if (P == Profile::python) *out++ = '\n';
    return output_.close(out);
  }

 private:
  // Returned, with nothing written, for a value that the policy has to convert.
  static char* declined() {
    static char mark;
    return &mark;
  }

  INLINE char* value(char* out, PyObject* item) {
    PyTypeObject* type = Py_TYPE(item);
    if (OFTEN(type == &PyLong_Type) && LIKELY(is_one_digit(item))) {
      out = write_signed(out, one_digit_value(item));
    } else if (OFTEN(type == &PyFloat_Type)) {
      if (!(out = real(out, PyFloat_AS_DOUBLE(item)))) return nullptr;
    } else if (char* end =
                   OFTEN(type == &PyUnicode_Type) ? short_plain_string(out, item) : nullptr) {
      out = end;
    } else if (item == Py_None) {
      out = write_literal(out, "null");
    } else if (type == &PyBool_Type) {
      out = boolean(out, item == Py_True);
    } else if (!(out = any_value(out, item))) {
      return nullptr;
    }
    return settle(out);
  }

  NOINLINE char* any_value(char* out, PyObject* source) {
    Ref owner = Ref::share(source), converted;
    Py_ssize_t offset = output_.offset(out);
    PyObject* item = source;
    for (int round = 0; round < kMaxDepth; ++round) {
      out = as_it_stands(out, source, item);
      if (LIKELY(out != declined())) return out;
      out = output_.at(offset);
      if (!(converted = convert(item, out))) return nullptr;
      item = converted.get();
    }
    return refuse("endless_conversion");
  }

  INLINE char* as_it_stands(char* out, PyObject* source, PyObject* item) {
    PyTypeObject* type = Py_TYPE(item);
    bool exact = type == &PyDict_Type || type == &PyList_Type || type == &PyUnicode_Type ||
                 type == &PyLong_Type || type == &PyTuple_Type;
    if (!exact && PyType_IsSubtype(type, seam_.enumeration)) return declined();
    if (PyDict_Check(item)) return dict(out, source, item);
    if (PyList_Check(item)) return sequence(out, source, (PyListObject*)item);
    if (PyUnicode_Check(item)) return string(out, item);
    if (PyTuple_Check(item)) {
      // A named tuple's fields have names, which may be those of secrets.
      return redacts_ && !exact ? declined() : sequence(out, source, (PyTupleObject*)item);
    }
    if (type == &PyBool_Type) return boolean(out, item == Py_True);
    if (PyLong_Check(item)) return integer(out, item);
    return uncommon(out, source, item);
  }

  NOINLINE char* uncommon(char* out, PyObject* source, PyObject* item) {
    if (item == Py_None) return write_literal(out, "null");
    if (PyFloat_Check(item)) return real(out, PyFloat_AS_DOUBLE(item));
    members_.pin();
    if (Py_IS_TYPE(item, seam_.numbers)) return numbers(out, source, item);
    if (Py_IS_TYPE(item, seam_.elements)) return elements(out, source, item);
    if (Py_IS_TYPE(item, seam_.digits)) return digits(out, item);
    return declined();
  }

  // scalars.h
  static INLINE bool is_one_digit(PyObject* number);
  static INLINE int64_t one_digit_value(PyObject* number);
  static INLINE char* boolean(char* out, bool truth);
  static INLINE char* short_plain_string(char* out, PyObject* text);
  INLINE char* real(char* out, double number);
  INLINE char* integer(char* out, PyObject* number);
  char* digits(char* out, PyObject* wrapper);
  NOINLINE char* string(char* out, PyObject* text);
  template <class Char>
  INLINE char* characters(char* out, PyObject* text);

  // arrays.h
  template <class Sequence>
  NOINLINE char* sequence(char* out, PyObject* source, Sequence* items);
  char* elements(char* out, PyObject* source, PyObject* lazy);
  char* numbers(char* out, PyObject* source, PyObject* wrapper);
  template <class T>
  char* axis(char* out, PyObject* source, const Buffer& buffer, const char* from, int number);
  template <class T>
  INLINE char* element(char* out, T number);

  // objects.h
  NOINLINE char* dict(char* out, PyObject* source, PyObject* mapping);
  NOINLINE char* unfamiliar(char* out, PyObject* source, size_t first, Py_ssize_t count,
                            uint64_t hash);
  INLINE char* shaped(char* out, PyObject* source, size_t first, Shape* shape);
  NOINLINE char* redacted(char* out, PyObject* item);

  bool redacts_;
  Shapes shapes_;
};

}  // namespace canonrep
