// The loops over a batch's samples and over a chain's steps. They time each call, which in Python would take longer
// than a cheap sample does.
#include <chrono>

#include "core.h"

namespace bl {
namespace {

constexpr size_t kPlace = 0, kStop = 2;  // cells of `running.progress`
PyObject* word;                          // the name of that attribute

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

nb::object call(nb::handle function, nb::handle value) { return checked(PyObject_CallOneArg(function.ptr(), value.ptr())); }

// A writable buffer of at least `count` numbers of eight bytes.
template <typename Number>
struct Cells {
  Cells(nb::handle object, size_t count) {
    if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_WRITABLE) < 0) throw nb::python_error();
    if (size_t(view.len) >= count * sizeof(Number)) return;
    PyBuffer_Release(&view);
    throw nb::value_error("the buffer has too few cells");
  }
  Cells(const Cells&) = delete;
  ~Cells() { PyBuffer_Release(&view); }
  volatile Number& operator[](size_t i) const { return static_cast<volatile Number*>(view.buf)[i]; }

  Py_buffer view;
};

struct SampleLoop {
  void run(nb::handle keys, nb::handle read, nb::handle transform, nb::list samples, nb::handle progress_cells,
           nb::handle scope, uint64_t first, uint64_t stride) {
    const Cells<int64_t> progress(progress_cells, kStop + 1);
    const nb::object all = checked(PySequence_Tuple(keys.ptr()));
    double started = now();
    for (++place; place < PyTuple_GET_SIZE(all.ptr()); ++place) {
      progress[kPlace] = place;
      if (progress[kStop]) {
        PyErr_SetNone(PyExc_SystemExit);
        throw nb::python_error();
      }
      if (!scope.is_none()) nb::setattr(scope, word, nb::int_(first + uint64_t(place) * stride));
      nb::object sample = nb::borrow(PyTuple_GET_ITEM(all.ptr(), place));
      double ended = started;
      if (!read.is_none()) sample = call(read, sample), ended = now();
      if (!transform.is_none()) {
        const double was_read = ended;
        sample = call(transform, sample), ended = now();
        transform_seconds += ended - was_read;
      }
      samples.append(sample);
      if (place >= ignored && ended - started > slowest_seconds) slowest_seconds = ended - started, slowest = place;
      started = ended;
    }
  }

  int64_t ignored;
  int64_t place = -1, slowest = -1;
  double transform_seconds = 0, slowest_seconds = 0;
};

nb::object run_steps(nb::tuple steps, nb::handle cells, nb::object value) {
  const Cells<double> seconds(cells, steps.size());
  double started = now();
  for (size_t i = 0; i < steps.size(); ++i) {
    value = call(steps[i], value);
    const double ended = now();
    seconds[i] = seconds[i] + (ended - started), started = ended;
  }
  return value;
}

}  // namespace

void bind_samples(nb::module_& m) {
  using namespace nb::literals;
  word = PyUnicode_InternFromString("word");
  nb::class_<SampleLoop>(m, "SampleLoop")
      .def("__init__", [](SampleLoop* self, int64_t ignored) { new (self) SampleLoop{ignored}; })
      .def("run", &SampleLoop::run, "keys"_a, "read"_a.none(), "transform"_a.none(), "samples"_a, "progress"_a,
           "scope"_a.none() = nb::none(), "first"_a = 0, "stride"_a = 0)
      .def_ro("place", &SampleLoop::place)
      .def_ro("slowest", &SampleLoop::slowest)
      .def_ro("slowest_seconds", &SampleLoop::slowest_seconds)
      .def_ro("transform_seconds", &SampleLoop::transform_seconds);
  m.def("run_steps", &run_steps, "steps"_a, "seconds"_a, "value"_a.none());
}

}  // namespace bl
