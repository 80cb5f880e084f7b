// Seeds, keeps and restores the global generators in one call each. Their own methods make a Python integer of each
// word, which takes longer than loading a small batch.
#include <cstring>

#include "core.h"
#include "hash.h"

namespace bl {
namespace {

constexpr size_t kWords = 624, kTwisterBytes = 4 * (kWords + 1), kNormalBytes = 16;
// All three are Mersenne twisters, so one seed would give them the same numbers. These are part of the stored order.
constexpr uint64_t kPython = 3, kNumpy = 4, kTorch = 5;
PyObject *gauss_next, *get_state, *set_state, *manual_seed;

// The caller has checked the addresses, and `owners` keeps them valid.
struct Twisters {
  nb::object python, python_seed, owners;
  char *python_words, *numpy_words, *numpy_normal;  // the last is the second of a pair of normal values, if one waits

  void seed(uint64_t key, nb::handle torch) const {
    python_seed(mix(key, kPython));
    nb::setattr(python, gauss_next, nb::none());
    const uint64_t numpy_key = mix(key, kNumpy);
    for (size_t i = 0; i < kWords / 2; ++i) {
      const uint64_t pair = mix(numpy_key, i);
      memcpy(numpy_words + 8 * i, &pair, 8);
    }
    const uint32_t position = kWords;
    memcpy(numpy_words + 4 * kWords, &position, 4);
    memset(numpy_normal, 0, kNormalBytes);
    if (!torch.is_none()) checked(PyObject_CallMethodOneArg(torch.ptr(), manual_seed, nb::cast(mix(key, kTorch)).ptr()));
  }
};

class SavedTwisters {
 public:
  SavedTwisters(const Twisters& twisters, nb::object torch)
      : twisters_(twisters), torch_(std::move(torch)), waiting_(nb::getattr(twisters.python, gauss_next)) {
    memcpy(python_, twisters.python_words, kTwisterBytes);
    memcpy(numpy_, twisters.numpy_words, kTwisterBytes);
    memcpy(normal_, twisters.numpy_normal, kNormalBytes);
    if (!torch_.is_none()) torch_state_ = checked(PyObject_CallMethodNoArgs(torch_.ptr(), get_state));
  }

  void restore() const {
    memcpy(twisters_.python_words, python_, kTwisterBytes);
    memcpy(twisters_.numpy_words, numpy_, kTwisterBytes);
    memcpy(twisters_.numpy_normal, normal_, kNormalBytes);
    nb::setattr(twisters_.python, gauss_next, waiting_);
    if (!torch_.is_none()) checked(PyObject_CallMethodOneArg(torch_.ptr(), set_state, torch_state_.ptr()));
  }

 private:
  Twisters twisters_;
  nb::object torch_, waiting_, torch_state_;
  char python_[kTwisterBytes], numpy_[kTwisterBytes], normal_[kNormalBytes];
};

}  // namespace

void bind_generators(nb::module_& m) {
  gauss_next = PyUnicode_InternFromString("gauss_next");
  get_state = PyUnicode_InternFromString("get_state");
  set_state = PyUnicode_InternFromString("set_state");
  manual_seed = PyUnicode_InternFromString("manual_seed");
  nb::class_<Twisters>(m, "Twisters")
      .def("__init__",
           [](Twisters* self, nb::object python, nb::object seed, nb::object owners, uintptr_t python_words,
              uintptr_t numpy_words, uintptr_t numpy_normal) {
             const auto at = [](uintptr_t address) { return reinterpret_cast<char*>(address); };
             new (self) Twisters{python, seed, owners, at(python_words), at(numpy_words), at(numpy_normal)};
           })
      .def("seed", &Twisters::seed, nb::arg("key"), nb::arg("torch").none());
  nb::class_<SavedTwisters>(m, "SavedTwisters")
      .def(nb::init<const Twisters&, nb::object>(), nb::arg("twisters"), nb::arg("torch").none())
      .def("__call__", &SavedTwisters::restore);
}

}  // namespace bl
