// The encoder's output, written straight into the bytes object that the caller will get.
//
// The write position is passed around as a pointer, so that it stays in a register. Once `settle`
// or `reserve` has returned it, at least kSlack bytes can be written there without a check.
#pragma once

#include "base.h"

namespace canonrep {

class Output {
 public:
  static constexpr Py_ssize_t kSlack = 128;

  explicit Output(Py_ssize_t limit) : limit_(limit) {}
  Output(const Output&) = delete;
  ~Output() {
    if (object_) seal(0);
  }

  // `type` is a subclass of bytes.
  char* open(PyTypeObject* type) {
    object_ = PyObject_GC_NewVar(PyBytesObject, type, kFirstCapacity);
    return object_ ? moved(kFirstCapacity, 0) : nullptr;
  }

  Ref close(char* out) {
    Py_ssize_t size = offset(out);
    if (size > kFirstCapacity) usual_size_ = size;
    // A little waste is kept: malloc can then hand the same block to the next report.
    if (capacity_ - size > size / 8 && !resize(size, size)) return Ref();
    return seal(size);
  }

  Py_ssize_t offset(const char* out) const { return out - start_; }
  char* at(Py_ssize_t offset) const { return start_ + offset; }
  // How many more bytes the limit allows. Negative once it is passed.
  Py_ssize_t room(const char* out) const { return limit_ - offset(out); }
  // False when the limit is passed or the slack is used up.
  bool is_settled(const char* out) const { return out <= guard_; }

  INLINE char* reserve(char* out, Py_ssize_t count) {
    Py_ssize_t needed = offset(out) + count + kSlack;
    return LIKELY(needed <= capacity_) ? out : grow(out, needed);
  }

 private:
  static constexpr Py_ssize_t kFirstCapacity = 4096;

  COLD char* grow(char* out, Py_ssize_t needed) {
    // Reports come in similar sizes, and one block of the right size saves moving and page faults.
    Py_ssize_t guess = usual_size_ + usual_size_ / 16;
    Py_ssize_t capacity = std::max(capacity_ + capacity_ / 2, std::min(guess, 64 * needed));
    return resize(std::max(needed, std::min(capacity, limit_ + 2 * kSlack)), offset(out));
  }

  char* resize(Py_ssize_t capacity, Py_ssize_t offset) {
    PyBytesObject* resized = PyObject_GC_Resize(PyBytesObject, object_, capacity);
    if (!resized) return nullptr;
    object_ = resized;
    return moved(capacity, offset);
  }

  char* moved(Py_ssize_t capacity, Py_ssize_t offset) {
    start_ = object_->ob_sval;
    capacity_ = capacity;
    guard_ = start_ + std::min(capacity - kSlack, limit_);
    return start_ + offset;
  }

  // Does what the type's own allocator would have done, which is to zero what is not data: the
  // closing NUL and, before Python 3.12, the slot for the instance's dict that follows it.
  Ref seal(Py_ssize_t size) {
    char* end = (char*)object_ + _PyObject_VAR_SIZE(Py_TYPE(object_), size);
    std::fill(object_->ob_sval + size, end, 0);
    Py_SET_SIZE(object_, size);
    store<Py_hash_t>((char*)object_ + sizeof(PyVarObject), -1);  // The hash is not yet known.
    PyObject_GC_Track(object_);
    return Ref((PyObject*)std::exchange(object_, nullptr));
  }

  static inline Py_ssize_t usual_size_ = 0;  // Guarded by the GIL.

  char* guard_ = nullptr;
  char* start_ = nullptr;
  Py_ssize_t limit_;
  Py_ssize_t capacity_ = 0;
  PyBytesObject* object_ = nullptr;
};

}  // namespace canonrep
