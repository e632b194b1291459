// The part of the encoder that knows where it is: the output, the limit, the open containers, and
// the calls to the Python `Policy`. It measures against the limit at the same points as the
// portable encoder, so that both name the same path.
#pragma once

#include "keys.h"
#include "output.h"

namespace canonrep {

// The Python classes that the encoder deals in, and the names that it looks up on them.
struct Seam {
  PyTypeObject *encoded, *enumeration, *elements, *numbers, *digits, *refusal;
  PyObject *convert, *redact, *non_finite, *unlisted, *is_secret, *text, *length, *items, *array;
};

class Writer {
 protected:
  // A container that is open, as the caller gave it, and the step into it: a key, else an index.
  struct Frame {
    PyObject* source;
    PyObject* key;
    Py_ssize_t index;
  };

  Writer(const Seam& seam, Py_ssize_t limit, PyObject* policy, int max_depth)
      : output_(seam.encoded, limit), seam_(seam), policy_(policy), max_depth_(max_depth) {}

  // Ends a value: refuses if it passed the limit, and restores the output's slack.
  INLINE char* settle(char* out) { return LIKELY(output_.is_settled(out)) ? out : resettle(out); }

  INLINE bool need(const char* out, Py_ssize_t size) {
    return LIKELY(size <= output_.room(out)) || refuse("size");
  }

  INLINE bool can_open(const char* out, Py_ssize_t least_size) {
    if (UNLIKELY(depth_ >= max_depth_)) return refuse("depth");
    return need(out, std::max<Py_ssize_t>(least_size, 2));
  }

  // Settles too, because brackets can follow one another for longer than the slack lasts.
  INLINE char* open(char* out, char bracket) {
    *out = bracket;
    return settle(out + 1);
  }

  INLINE Frame& enter(PyObject* source) { return trail_[depth_++] = {source, nullptr, 0}; }

  // Each item is followed by a comma, and the last of those becomes the closing bracket.
  INLINE char* leave(char* out, char bracket) {
    --depth_;
    out[-1] = bracket;
    return out;
  }

  NOINLINE char* refuse(const char* reason) {
    if (Ref trail = this->trail()) {
      Ref refusal(PyObject_CallFunction((PyObject*)seam_.refusal, "sO", reason, trail.get()));
      if (refusal) PyErr_SetObject((PyObject*)seam_.refusal, refusal.get());
    }
    return nullptr;
  }

  // The caller owns a reference to `value` in this call and the next.
  Ref convert(PyObject* value, const char* out) {
    Ref room(PyLong_FromSsize_t(output_.room(out)));
    return room ? ask(seam_.convert, value, room.get()) : Ref();
  }

  Ref redact(PyObject* value) { return ask(seam_.redact, value); }

  // 1 or 0, or -1 on an error.
  int is_secret(PyObject* key) {
    members_.pin();
    if (!is_secret_ && !(is_secret_ = Ref(PyObject_GetAttr(policy_, seam_.is_secret)))) return -1;
    Ref answer(PyObject_CallOneArg(is_secret_.get(), key));
    return answer ? PyObject_IsTrue(answer.get()) : -1;
  }

  NOINLINE char* non_finite(char* out, double value) {
    if (listing_) {
      Ref number(PyFloat_FromDouble(value));
      Ref more = number ? ask(seam_.non_finite, number.get()) : Ref();
      if (!more) return nullptr;
      listing_ = more.get() == Py_True;
    } else {
      ++unlisted_;
    }
    if (value != value) return write_literal(out, "\"NaN\"");
    return value > 0 ? write_literal(out, "\"Infinity\"") : write_literal(out, "\"-Infinity\"");
  }

  bool report_unlisted() {
    if (!unlisted_) return true;
    Ref count(PyLong_FromSsize_t(unlisted_));
    return count && Ref(PyObject_CallMethodOneArg(policy_, seam_.unlisted, count.get()));
  }

  Output output_;
  const Seam& seam_;
  Members members_;

 private:
  NOINLINE char* resettle(char* out) { return need(out, 0) ? output_.reserve(out, 0) : nullptr; }

  // Calls a method of the policy with the trail as its last argument.
  template <class... Objects>
  Ref ask(PyObject* method, Objects... leading) {
    Ref trail = this->trail(), answer;
    if (!trail) return answer;
    // A hook can encode again, so Python must know how much of the C stack is already in use.
    constexpr int kEncoderItself = 32;  // Its 15 KB, in calls of some 500 bytes.
    int calls = kEncoderItself + depth_, entered = 0;
    while (entered < calls && !Py_EnterRecursiveCall(" while encoding a report")) ++entered;
    if (entered == calls) {
      PyObject* args[] = {policy_, leading..., trail.get()};
      answer = Ref(PyObject_VectorcallMethod(method, args, sizeof...(leading) + 2, nullptr));
    }
    while (entered--) Py_LeaveRecursiveCall();
    return answer;
  }

  Ref trail() {
    members_.pin();  // Making a tuple can start the garbage collector, which runs finalizers.
    Ref trail(PyTuple_New(depth_));
    for (int depth = 0; trail && depth < depth_; ++depth) {
      const Frame& frame = trail_[depth];
      Ref step = frame.key ? Ref::share(frame.key) : Ref(PyLong_FromSsize_t(frame.index));
      PyObject* pair = step ? PyTuple_Pack(2, frame.source, step.get()) : nullptr;
      if (!pair) return Ref();
      PyTuple_SET_ITEM(trail.get(), depth, pair);
    }
    return trail;
  }

  PyObject* policy_;
  Ref is_secret_;
  bool listing_ = true;
  Py_ssize_t unlisted_ = 0;
  int max_depth_;
  int depth_ = 0;
  Frame trail_[kMaxDepth];
};

}  // namespace canonrep
