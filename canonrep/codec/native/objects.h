// The encoder's methods for dicts. One whose keys are not all exact strs of real Unicode text is
// left to the policy.
#pragma once

#include "encoder.h"

namespace canonrep {

template <Profile P>
char* Encoder<P>::dict(char* out, PyObject* source, PyObject* mapping) {
  Py_ssize_t count = PyDict_GET_SIZE(mapping);
  if (!can_open(out, 5 * count + 1)) return nullptr;
  if (count == 0) return write_literal(out, "{}");
  size_t first = members_.size();
  Member* members = members_.push(count);
  if (!members) return nullptr;

  uint64_t hash = 0;
  Py_ssize_t position = 0;
  for (Member* member = members; member < members + count; ++member) {
    PyDict_Next(mapping, &position, &member->key, &member->value);
    if (UNLIKELY(!PyUnicode_CheckExact(member->key))) return members_.pop(first), declined();
    hash = Shapes::mix(hash, member->key);
  }
  Shape* shape = shapes_.find(hash, members, count);
  out = shape ? shaped(out, source, first, shape) : unfamiliar(out, source, first, count, hash);
  members_.pop(first);
  return out;
}

template <Profile P>
char* Encoder<P>::shaped(char* out, PyObject* source, size_t first, Shape* shape) {
  if (!need(out, shape->least_size)) return nullptr;
  if (!(out = open(out, '{'))) return nullptr;
  Frame& frame = enter(source);
  for (Shape::Field *field = shape->fields(), *end = field + shape->count; field < end; ++field) {
    Member member = members_[first + field->source];
    frame.key = member.key;
    std::memcpy(out, field->label, 32);
    if (UNLIKELY(field->length > 32)) std::memcpy(out, field->label, Shape::kMostLabel);
    if (!(out = settle(out + field->length))) return nullptr;
    out = UNLIKELY(field->secret) ? redacted(out, member.value) : value(out, member.value);
    if (!out) return nullptr;
    *out++ = ',';
  }
  return leave(out, '}');
}

template <Profile P>
char* Encoder<P>::unfamiliar(char* out, PyObject* source, size_t first, Py_ssize_t count,
                             uint64_t hash) {
  Member* members = &members_[first];
  Py_ssize_t least_size = 1;
  bool all_ascii = true;
  for (Member* member = members; member < members + count; ++member) {
    least_size += PyUnicode_GET_LENGTH(member->key) + 5;
    all_ascii &= bool(PyUnicode_IS_COMPACT_ASCII(member->key));
  }
  if (!need(out, least_size)) return nullptr;

  if (!all_ascii) {
    auto is_broken = [](const Member& member) { return has_surrogate(member.key); };
    if (std::any_of(members, members + count, is_broken)) return declined();
  } else if (shapes_.wants(hash, count)) {
    if (Shape* shape = shapes_.template add<P>(hash, members, count, least_size)) {
      for (Py_ssize_t index = 0; redacts_ && index < count; ++index) {
        Shape::Field& field = shape->fields()[index];
        int secret = is_secret(members[field.source].key);
        if (secret < 0) return nullptr;
        field.secret = secret;
      }
      return shaped(out, source, first, shape);
    }
  }

  sort_members<P>(members, members + count, all_ascii);
  if (!(out = open(out, '{'))) return nullptr;
  Frame& frame = enter(source);
  for (size_t index = first; index < first + count; ++index) {
    Member member = members_[index];
    frame.key = member.key;
    char* end = short_plain_string(out, member.key);
    if (!end && !(end = string(out, member.key))) return nullptr;
    if (!(out = settle(write_literal(end, ":")))) return nullptr;
    int secret = redacts_ ? is_secret(member.key) : 0;
    if (secret < 0) return nullptr;
    if (!(out = secret ? redacted(out, member.value) : value(out, member.value))) return nullptr;
    *out++ = ',';
  }
  return leave(out, '}');
}

template <Profile P>
char* Encoder<P>::redacted(char* out, PyObject* item) {
  Ref replacement = redact(item);
  if (!replacement || !(out = any_value(out, replacement.get()))) return nullptr;
  return settle(out);
}

}  // namespace canonrep
