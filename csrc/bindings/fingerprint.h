// Tells, far more quickly than Python could, whether some dicts still hold the same objects.
#pragma once

#include <vector>

#include "bindings/call.h"

namespace marlx::bindings {

// The addresses of all keys and values, in order, and the versions of the values' classes, which
// change whenever a class does. The caller keeps the objects alive, or others could take their
// place.
inline py::bytes fingerprint(py::handle dicts) {
  size_t entries = 0;
  for (size_t i = 0; i < length(dicts); ++i) {
    require(PyDict_Check(item(dicts, i).ptr()));
    entries += PyDict_GET_SIZE(item(dicts, i).ptr());
  }
  std::vector<std::uintptr_t> words(3 * entries + length(dicts));
  std::uintptr_t* word = words.data();
  for (size_t i = 0; i < length(dicts); ++i) {
    PyObject *dict = item(dicts, i).ptr(), *key, *value;
    Py_ssize_t position = 0, count = PyDict_GET_SIZE(dict);
    for (*word++ = count; count > 0 && PyDict_Next(dict, &position, &key, &value); --count) {
      *word++ = reinterpret_cast<std::uintptr_t>(key);
      *word++ = reinterpret_cast<std::uintptr_t>(value);
      *word++ = Py_TYPE(value)->tp_version_tag;
    }
  }
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof *word};
}

}  // namespace marlx::bindings
