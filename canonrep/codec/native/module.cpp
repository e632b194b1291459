// canonrep.codec._native: the two functions that _native.pyi describes.
//
// The engine is one translation unit, so that the compiler can inline across its files.
#include "arrays.h"
#include "objects.h"
#include "scalars.h"
#include "scanner.h"

namespace canonrep {
namespace {

// Below this size a scan is over sooner than another thread could use the GIL.
constexpr Py_ssize_t kLeastToRelease = 32 * 1024;

Seam seam;  // Set once, and kept for the life of the process.

PyObject* encode(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 4 || !PyTuple_Check(args[3]) || PyTuple_GET_SIZE(args[3]) != 4) {
    return PyErr_Format(PyExc_TypeError, "encode takes a value, a limit, a policy and its terms");
  }
  PyObject *value = args[0], *policy = args[2], **terms = ((PyTupleObject*)args[3])->ob_item;
  Py_ssize_t limit = PyLong_AsSsize_t(args[1]), depth = PyLong_AsSsize_t(terms[1]);
  if (PyErr_Occurred()) return nullptr;
  limit = std::clamp<Py_ssize_t>(limit, 0, PY_SSIZE_T_MAX / 8);
  int max_depth = int(std::clamp<Py_ssize_t>(depth, 0, kMaxDepth));
  bool rfc8785 = terms[0] == Py_True, redacts = terms[2] == Py_True;
  Ref data =
      rfc8785 ? Encoder<Profile::rfc8785>(seam, limit, policy, max_depth, redacts).document(value)
              : Encoder<Profile::python>(seam, limit, policy, max_depth, redacts).document(value);
  if (data && PyObject_GenericSetDict(data.get(), terms[3], nullptr) < 0) return nullptr;
  return data.release();
}

PyObject* describe_fault(const Verdict& verdict, const char* begin) {
  Ref steps(PyList_New(0));
  if (!steps) return nullptr;
  for (int depth = 0; depth < verdict.depth; ++depth) {
    const auto& [key, index] = verdict.levels[depth];
    Ref step(key.text ? PyBytes_FromStringAndSize(key.text - 1, key.length + 2)
                      : PyLong_FromSsize_t(index));
    if (!step || PyList_Append(steps.get(), step.get()) < 0) return nullptr;
  }
  return Py_BuildValue("snO", verdict.fault, Py_ssize_t(verdict.at - begin), steps.get());
}

PyObject* scan(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 3 || !PyBytes_Check(args[0])) {
    return PyErr_Format(PyExc_TypeError, "scan takes bytes and 2 flags");
  }
  const char *begin = PyBytes_AS_STRING(args[0]), *end = begin + PyBytes_GET_SIZE(args[0]);
  auto run =
      args[1] == Py_True ? canonrep::scan<Profile::rfc8785> : canonrep::scan<Profile::python>;
  bool full = args[2] != Py_False;
  Verdict verdict;
  PyThreadState* thread = end - begin >= kLeastToRelease ? PyEval_SaveThread() : nullptr;
  run(begin, end, full, verdict);
  if (thread) PyEval_RestoreThread(thread);
  return verdict.fault ? describe_fault(verdict, begin) : PyBool_FromLong(verdict.wide);
}

bool import_class(PyTypeObject*& slot, const char* module, const char* name) {
  Ref home(PyImport_ImportModule(module));
  slot = home ? (PyTypeObject*)PyObject_GetAttrString(home.get(), name) : nullptr;
  return slot;
}

PyMethodDef methods[] = {
    {"encode", (PyCFunction)(void (*)())encode, METH_FASTCALL, nullptr},
    {"scan", (PyCFunction)(void (*)())scan, METH_FASTCALL, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr,
};

PyObject* create_module() {
  bool found = import_class(seam.encoded, "canonrep.codec.provenance", "Encoded") &&
               import_class(seam.enumeration, "enum", "Enum") &&
               import_class(seam.elements, "canonrep.codec.seam", "Elements") &&
               import_class(seam.numbers, "canonrep.codec.seam", "Numbers") &&
               import_class(seam.digits, "canonrep.codec.seam", "Digits") &&
               import_class(seam.refusal, "canonrep.codec.seam", "Refusal");
  for (auto [slot, name] : {std::pair{&seam.convert, "convert"},
                            {&seam.redact, "redact"},
                            {&seam.non_finite, "non_finite"},
                            {&seam.unlisted, "unlisted"},
                            {&seam.is_secret, "is_secret"},
                            {&seam.text, "text"},
                            {&seam.length, "length"},
                            {&seam.items, "items"},
                            {&seam.array, "array"}}) {
    found = found && (*slot = PyUnicode_InternFromString(name));
  }
  return found ? PyModule_Create(&definition) : nullptr;
}

}  // namespace
}  // namespace canonrep

PyMODINIT_FUNC PyInit__native() { return canonrep::create_module(); }
