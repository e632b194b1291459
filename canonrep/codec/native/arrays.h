// The encoder's methods for all that becomes a JSON array.
#pragma once

#include "encoder.h"

namespace canonrep {

// Writes items from `index` on while `read` gives small ones, as it does for token ids and counts.
// Returns the next index, which is still below `length`: the last item takes the general path.
template <class Read>
INLINE Py_ssize_t write_small_items(char*& out, Py_ssize_t headroom, Py_ssize_t index,
                                    Py_ssize_t length, Read read) {
  for (Py_ssize_t stop = std::min(length - 1, index + headroom / 8); index < stop; ++index) {
    uint64_t number = read(index);
    if (UNLIKELY(number >= kSmallItems)) break;
    out = write_small_item(out, uint32_t(number));
  }
  return index;
}

template <Profile P>
template <class Sequence>
char* Encoder<P>::sequence(char* out, PyObject* source, Sequence* items) {
  const Py_ssize_t& length = items->ob_base.ob_size;
  if (!can_open(out, 2 * length + 1)) return nullptr;
  if (length == 0) return write_literal(out, "[]");
  if (!(out = open(out, '['))) return nullptr;
  Frame& frame = enter(source);
  for (Py_ssize_t index = 0; index < length; ++index) {
    PyObject** all = items->ob_item;
    if (OFTEN(PyLong_CheckExact(all[index]))) {
      index = write_small_items(out, output_.headroom(out), index, length, [all](Py_ssize_t at) {
        return LIKELY(PyLong_CheckExact(all[at]) && is_one_digit(all[at]))
                   ? one_digit_value(all[at])
                   : -1;
      });
    }
    frame.index = index;
    if (!(out = value(out, all[index]))) return nullptr;
    *out++ = ',';
  }
  return leave(out, ']');
}

template <Profile P>
char* Encoder<P>::elements(char* out, PyObject* source, PyObject* lazy) {
  Ref length(PyObject_GetAttr(lazy, seam_.length));
  Py_ssize_t count = length ? PyNumber_AsSsize_t(length.get(), nullptr) : -1;
  if (PyErr_Occurred()) return nullptr;
  if (!can_open(out, 2 * std::clamp<Py_ssize_t>(count, 0, PY_SSIZE_T_MAX / 4) + 1)) return nullptr;
  Ref items(PyObject_GetAttr(lazy, seam_.items));
  Ref iterator(items ? PyObject_GetIter(items.get()) : nullptr);
  if (!iterator) return nullptr;

  if (!(out = open(out, '['))) return nullptr;
  Frame& frame = enter(source);
  for (; Ref item{PyIter_Next(iterator.get())}; ++frame.index) {
    if (!(out = value(out, item.get()))) return nullptr;
    *out++ = ',';
  }
  return PyErr_Occurred() ? nullptr : leave(out + (frame.index == 0), ']');
}

template <Profile P>
char* Encoder<P>::numbers(char* out, PyObject* source, PyObject* wrapper) {
  Ref array(PyObject_GetAttr(wrapper, seam_.array));
  Buffer buffer;
  if (!array || !buffer.open(array.get())) return nullptr;
  return buffer.with_type([&](auto sample) {
    return axis<decltype(sample)>(out, source, buffer, (const char*)buffer.view.buf, 0);
  });
}

template <Profile P>
template <class T>
char* Encoder<P>::axis(char* out, PyObject* source, const Buffer& buffer, const char* from,
                       int number) {
  Py_ssize_t length = buffer.view.shape[number], stride = buffer.view.strides[number];
  if (!can_open(out, 2 * length + 1)) return nullptr;
  if (length == 0) return write_literal(out, "[]");
  bool innermost = number + 1 == buffer.view.ndim, swapped = buffer.swapped();
  if (!(out = open(out, '['))) return nullptr;
  Frame& frame = enter(source);
  for (Py_ssize_t index = 0; index < length; ++index) {
    if constexpr (std::is_integral_v<T>) {
      if (innermost && !swapped) {
        auto read = [=](Py_ssize_t at) { return load<T>(from + at * stride); };
        index = write_small_items(out, output_.headroom(out), index, length, read);
      }
    }
    frame.index = index;
    const char* at = from + index * stride;
    out = LIKELY(innermost) ? element(out, Buffer::read<T>(at, swapped))
                            : axis<T>(out, Py_None, buffer, at, number + 1);
    if (!out || !(out = settle(out))) return nullptr;
    *out++ = ',';
  }
  return leave(out, ']');
}

template <Profile P>
template <class T>
char* Encoder<P>::element(char* out, T number) {
  if constexpr (std::is_same_v<T, Boolean>) {
    return boolean(out, number.byte);
  } else if constexpr (std::is_same_v<T, Half>) {
    return real(out, widen(number));
  } else if constexpr (std::is_floating_point_v<T>) {
    return real(out, number);
  } else {
    if constexpr (P == Profile::rfc8785 && sizeof(T) == 8) {
      if (UNLIKELY(number > T(kMaxSafeInt) || (std::is_signed_v<T> && number < T(-kMaxSafeInt)))) {
        Ref unsafe(std::is_signed_v<T> ? PyLong_FromLongLong(number)
                                       : PyLong_FromUnsignedLongLong(number));
        return unsafe ? any_value(out, unsafe.get()) : nullptr;
      }
    }
    return std::is_signed_v<T> ? write_signed(out, number) : write_unsigned(out, number);
  }
}

}  // namespace canonrep
