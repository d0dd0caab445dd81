// The extension module `_native`. Its interface is described in _native.pyi.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "mailbox.h"
#include "memory.h"
#include "queue.h"

namespace nb = nanobind;

namespace srt::cpu {
namespace {

// Python objects hold native ones and never the reverse, so a worker that drops the last reference
// to something does not need the GIL.
template <class T> struct Handle {
    std::shared_ptr<T> shared;
    T* operator->() const { return shared.get(); }
};

template <class T, class... Args> void construct(Handle<T>* self, Args&&... args) {
    new (self) Handle<T>{std::make_shared<T>(std::forward<Args>(args)...)};
}

template <class Function> void without_gil(Function function) {
    PyThreadState* state = PyEval_SaveThread();
    function();
    try {
        PyEval_RestoreThread(state);
    } catch (...) {
        // An exiting interpreter ends daemon threads here, by an unwinding that C++ cannot survive.
        for (;;) pause();
    }
}

// Specs

template <class Enum>
Enum parse(std::string_view name, std::initializer_list<std::string_view> names) {
    const auto found = std::find(names.begin(), names.end(), name);
    if (found == names.end()) throw std::invalid_argument("unknown operator " + std::string(name));
    return Enum(found - names.begin());
}

Op op_of(std::string_view name) {
    return parse<Op>(name, {"maximum", "minimum", "gradient", "cast", "add", "subtract", "multiply",
                            "equal", "not_equal", "less", "less_equal", "greater", "greater_equal",
                            "logical_and", "logical_or", "logical_not"});
}

Reduction reduction_of(std::string_view name) {
    return parse<Reduction>(name, {"min", "max", "minmax", "sum", "mean", "any", "all"});
}

using InputTuple = std::tuple<DType, std::optional<Extents>>;
using StepTuple = std::tuple<std::string_view, std::vector<int>, DType>;
using OutputTuple = std::tuple<int, Extents, std::optional<std::string_view>, DType>;
using KernelHandle = Handle<const Kernel>;

KernelHandle map(const InstructionSet& isa, Extents shape, const std::vector<InputTuple>& inputs,
                 const std::vector<StepTuple>& steps, const std::vector<OutputTuple>& outputs) {
    MapSpec spec{std::move(shape), {}, {}, {}};
    for (const auto& [dtype, strides] : inputs) spec.inputs.push_back({dtype, strides});
    for (const auto& [op, values, dtype] : steps) spec.steps.push_back({op_of(op), values, dtype});
    for (const auto& [value, strides, fold, dtype] : outputs) {
        spec.outputs.push_back({value, strides, {}, dtype});
        if (fold) spec.outputs.back().fold = reduction_of(*fold);
    }
    return {make_map(isa, spec)};
}

KernelHandle reduce(const InstructionSet& isa, std::string_view op, DType dtype, DType accumulator,
                    DType result, Extents kept, Extents kept_strides, Extents reduced,
                    Extents reduced_strides, std::vector<Extents> output_strides) {
    return {make_reduce(isa, {reduction_of(op), dtype, accumulator, result, kept, kept_strides,
                              reduced, reduced_strides, output_strides})};
}

void bind_kernels(nb::module_& module) {
    nb::enum_<DType>(module, "DType")
        .value("bool", DType::boolean)
        .value("int8", DType::int8)
        .value("int16", DType::int16)
        .value("int32", DType::int32)
        .value("int64", DType::int64)
        .value("uint8", DType::uint8)
        .value("uint16", DType::uint16)
        .value("uint32", DType::uint32)
        .value("uint64", DType::uint64)
        .value("float16", DType::float16)
        .value("bfloat16", DType::bfloat16)
        .value("float32", DType::float32)
        .value("float64", DType::float64);
    nb::class_<KernelHandle>(module, "Kernel");
    nb::class_<InstructionSet>(module, "InstructionSet")
        .def_ro("name", &InstructionSet::name)
        .def("map", map)
        .def("reduce", reduce)
        .def(
            "pack",
            [](const InstructionSet& isa, DType dtype, int64 count, int precision, bool is_signed) {
                return KernelHandle{make_pack(isa, dtype, count, precision, is_signed)};
            })
        .def("unpack", [](const InstructionSet& isa, int64 count, int precision, bool is_signed) {
            return KernelHandle{make_unpack(isa, count, precision, is_signed)};
        });
    module.def("instruction_sets", instruction_sets, nb::rv_policy::reference);
}

// Programs

void bind_programs(nb::module_& module) {
    using Self = Handle<Program>;
    nb::class_<Self>(module, "Program")
        .def("__init__", [](Self* self, int64 blocks) { construct(self, blocks); })
        .def("enter", [](Self& self, int64 block) { self->enter(block); })
        .def("invoke", [](Self& self, KernelHandle& kernel,
                          const std::vector<uint64>& words) { self->invoke(kernel.shared, words); })
        .def("begin_loop", [](Self& self) { self->begin_loop(); })
        .def("test_loop", [](Self& self, uint64 condition,
                             uint64 max_rounds) { self->test_loop(condition, max_rounds); })
        .def("begin_branch", [](Self& self, uint64 condition) { self->begin_branch(condition); })
        .def("otherwise", [](Self& self) { self->otherwise(); })
        .def("end", [](Self& self) { self->end(); });

    nb::class_<Handle<Run>>(module, "Run")
        .def("__init__", [](Handle<Run>* self, Self& program) { construct(self, program.shared); })
        .def("stop", [](Handle<Run>& self) { self->stop(); })
        .def("outcome", [](Handle<Run>& self) {
            constexpr const char* endings[] = {"finished", "stopped", "cut", "limit"};
            const auto limit =
                self->ending == Ending::limit ? std::optional(self->limit) : std::nullopt;
            return nb::make_tuple(endings[int(self->ending)], nb::tuple(nb::cast(self->entries)),
                                  limit);
        });
}

// Queues

// The hot path, so it reads the words itself instead of by way of a vector.
uint64 launch(Handle<Queue>& self, KernelHandle& kernel, nb::handle given) {
    const nb::object sequence = nb::steal(PySequence_Fast(given.ptr(), "words must be a sequence"));
    if (!sequence) throw nb::python_error();
    require(PySequence_Fast_GET_SIZE(sequence.ptr()) == kernel->word_count,
            "a kernel needs one word for each operand");
    PyObject** items = PySequence_Fast_ITEMS(sequence.ptr());
    uint64 words[max_operands];
    for (int i = 0; i < kernel->word_count; ++i) {
        words[i] = PyLong_AsUnsignedLong(items[i]);
        if (words[i] == ~0ull && PyErr_Occurred()) throw nb::python_error();
    }
    return self->launch(kernel.shared, words);
}

struct Reading : Handle<Timestamp> {
    uint64 ticket;
};

std::optional<Reading> take_timestamp(Handle<Queue>& queue) {
    Reading reading{{std::make_shared<Timestamp>()}, 0};
    reading.ticket = queue->stamp(reading.shared);
    return reading.ticket ? std::optional(std::move(reading)) : std::nullopt;
}

void bind_queues(nb::module_& module) {
    nb::class_<Handle<Pool>>(module, "Pool")
        .def("__init__",
             [](Handle<Pool>* self, int threads) { new (self) Handle<Pool>{Pool::start(threads)}; })
        .def("shutdown", [](Handle<Pool>& self) { self->shutdown(); });

    nb::class_<Handle<Mailbox>>(module, "Mailbox")
        .def("__init__", [](Handle<Mailbox>* self, int doorbell) { construct(self, doorbell); })
        .def("post", [](Handle<Mailbox>& self, uint64 token) { self->post(token); })
        .def("take", [](Handle<Mailbox>& self) { return self->take(); });

    nb::class_<Reading>(module, "Timestamp")
        .def_ro("ticket", &Reading::ticket)
        .def("since", [](const Reading& self, const Reading& earlier) {
            return double(self->nanoseconds - earlier->nanoseconds) / 1e9;
        });

    using Self = Handle<Queue>;
    nb::class_<Self>(module, "Queue")
        .def("__init__", [](Self* self, Handle<Pool>& pool,
                            int64 priority) { construct(self, pool.shared, priority); })
        .def("launch", launch)
        .def("copy",
             [](Self& self, const InstructionSet& isa, uint64 target, uint64 source, int64 bytes) {
                 const uint64 words[] = {source, target};
                 return self->launch(make_copy(isa, bytes), words);
             })
        .def("timestamp", take_timestamp)
        .def("block", [](Self& self, Self& other,
                         uint64 ticket) { return self->block(other.shared, ticket); })
        .def("run", [](Self& self, Handle<Run>& run) { return self->run(run.shared); })
        .def("record", [](Self& self) { return self->record(); })
        .def("completed", [](Self& self) { return self->completed(); })
        .def("poll", [](Self& self, uint64 ticket) { return self->completed() >= ticket; })
        .def("half_empty", [](Self& self) { return self->half_empty(); })
        .def("trim", [](Self& self) { self->trim(); })
        .def("watch", [](Self& self, uint64 ticket, Handle<Mailbox>& mailbox, uint64 token) {
            return self->watch(ticket, [mailbox, token] { mailbox->post(token); });
        });
}

void bind_memory(nb::module_& module) {
    nb::class_<Memory>(module, "Memory")
        .def(nb::init<uint64>())
        .def_prop_ro("used", &Memory::used)
        .def("allocate", &Memory::allocate)
        .def("free", [](Memory& self, uint64 start, uint64 bytes) {
            if (bytes < Memory::large) self.free(start, bytes);
            else without_gil([&] { self.free(start, bytes); });
        });
}

}  // namespace
}  // namespace srt::cpu

NB_MODULE(_native, module) {
    // Devices live as long as the process, and daemon threads hold on to them.
    nb::set_leak_warnings(false);
    srt::cpu::bind_kernels(module);
    srt::cpu::bind_programs(module);
    srt::cpu::bind_queues(module);
    srt::cpu::bind_memory(module);
}
