// Turning the steps of a Map into calls of row functions.

#include <algorithm>
#include <cstdlib>

#include "map_plan.h"

namespace srt::cpu {
namespace {

// "any" is the maximum of truth values, and "all" their minimum.
Reduction plain(Reduction op) {
    return op == Reduction::any ? Reduction::max : op == Reduction::all ? Reduction::min : op;
}

// Return the same operator in terms of "less", turning its sources round if need be.
Op without_greater(Op op, std::vector<int>& sources) {
    if (op != Op::greater && op != Op::greater_equal) return op;
    std::swap(sources[0], sources[1]);
    return op == Op::greater ? Op::less : Op::less_equal;
}

// Works in two passes. The first emits calls on *places*, which are the operands and then as many
// temporaries as it likes. The second lets temporaries that are never live together share a slot.
class Compiler {
public:
    Compiler(const InstructionSet& isa, const MapSpec& spec, const Geometry& geometry,
             Stores stores)
        : isa_(isa),
          spec_(spec),
          geometry_(geometry),
          stores_(stores),
          inputs_(int(spec.inputs.size())),
          operands_(inputs_ + int(spec.outputs.size())),
          where_(spec.inputs.size() + spec.steps.size(), nowhere) {
        for (const Input& input : spec.inputs) places_.push_back({input.dtype});
        for (const Output& output : spec.outputs) {
            places_.push_back({output.fold ? output.dtype : dtype_of(spec, output.value)});
        }
    }

    Listing compile() {
        for (int value = 0; value < int(where_.size()); ++value) {
            if (value >= inputs_) where_[value] = compute(value);
            // Folds come early, to free their temporaries.
            for (int output = inputs_; output < operands_; ++output) {
                if (output_of(output).fold && output_of(output).value == value) fold(output);
            }
        }
        store_all();
        drop_unneeded();
        find_hazards();
        assign_slots();
        return std::move(listing_);
    }

private:
    static constexpr int nowhere = -1;

    struct Place {
        DType dtype;
        bool uniform = false;
        uint64 outputs = 0;
        int last_read = -1;
        int slot = -1;
    };

    enum class Kind { move, repeatable, other };

    struct Call {
        RowFunction function;
        Kind kind;
        int result;
        std::vector<int> sources;
    };

    const Output& output_of(int operand) const { return spec_.outputs[operand - inputs_]; }
    int size_at(int place) const { return size_of(places_[place].dtype); }
    bool single() const { return geometry_.columns.length == 1; }

    // Whether row functions can use an operand where it lies.
    bool contiguous(int operand) const {
        const int64 size = size_at(operand);
        return single() || (geometry_.columns.strides[operand] == size &&
                            (!geometry_.flat ||
                             geometry_.rows.strides[operand] == size * geometry_.columns.length));
    }

    template <class Test> bool every_axis(Test test) const {
        return test(geometry_.columns.strides) && test(geometry_.rows.strides) &&
               std::all_of(geometry_.outer.begin(), geometry_.outer.end(),
                           [&](const Axis& axis) { return test(axis.strides); });
    }

    int temporary(DType dtype) {
        places_.push_back({dtype});
        return int(places_.size()) - 1;
    }

    int emit(RowFunction function, Kind kind, int result, std::vector<int> sources) {
        require(function != nullptr, "an operator does not take the dtype that it was given");
        calls_.push_back({function, kind, result, std::move(sources)});
        return result;
    }

    int move(int to, int from) { return emit(isa_.move(size_at(to)), Kind::move, to, {from}); }

    // Return a place where a value lies in contiguous rows.
    int read(int value) {
        int& place = where_[value];
        if (place != nowhere) return place;
        if (contiguous(value)) return place = value;
        place = move(temporary(places_[value].dtype), value);
        places_[place].uniform = every_axis([=](const Extents& s) { return s[value] == 0; });
        return place;
    }

    int convert(int place, DType dtype) {
        if (places_[place].dtype == dtype) return place;
        return emit(isa_.cast(dtype, places_[place].dtype), Kind::other, temporary(dtype), {place});
    }

    int destination(int value) {
        for (int operand = inputs_; stores_ == Stores::direct && operand < operands_; ++operand) {
            const Output& output = output_of(operand);
            if (!output.fold && output.value == value && contiguous(operand)) return operand;
        }
        return temporary(dtype_of(spec_, value));
    }

    int compute(int value) {
        const Step& step = spec_.steps[value - inputs_];
        const int result = destination(value);
        if (step.op == Op::maximum || step.op == Op::minimum) return extreme(step, result);

        std::vector<int> sources;
        for (int source : step.values) sources.push_back(read(source));
        const DType dtype = places_[sources[0]].dtype;
        Op op = without_greater(step.op, sources);
        switch (op) {
            case Op::cast: return emit(isa_.cast(step.dtype, dtype), Kind::other, result, sources);
            case Op::logical_not: sources[0] = convert(sources[0], DType::boolean); break;
            case Op::logical_and:
            case Op::logical_or:
                for (int& source : sources) source = convert(source, DType::boolean);
                op = op == Op::logical_or ? Op::maximum : Op::minimum;
                return emit(isa_.extreme(op, DType::boolean, 2, false), Kind::repeatable, result,
                            sources);
            default: break;
        }
        return emit(isa_.elementwise(op, places_[sources[0]].dtype), Kind::other, result, sources);
    }

    int64 uses(int value) const {
        int64 count = std::ranges::count(spec_.outputs, value, &Output::value);
        for (const Step& step : spec_.steps) count += std::ranges::count(step.values, value);
        return count;
    }

    // Try to do maximum(minimum(...), bound), or its mirror image, in one call. That leaves the
    // call for the inner step unneeded.
    bool clamp(const Step& step, int value, int bound, int result) {
        if (value < inputs_ || uses(value) > 1) return false;
        const Step& inner = spec_.steps[value - inputs_];
        const int arity = int(inner.values.size()) + 1;
        if (inner.op != (step.op == Op::maximum ? Op::minimum : Op::maximum)) return false;
        if (arity > max_arity) return false;
        const RowFunction function = isa_.extreme(inner.op, step.dtype, arity, true);
        if (!function) return false;
        std::vector<int> sources{read(bound)};
        for (int source : inner.values) sources.push_back(read(source));
        emit(function, Kind::repeatable, result, sources);
        return true;
    }

    int extreme(const Step& step, int result) {
        const std::vector<int>& values = step.values;
        if (values.size() == 2 && (clamp(step, values[0], values[1], result) ||
                                   clamp(step, values[1], values[0], result))) {
            return result;
        }
        std::vector<int> sources;
        const auto combine = [&](int into) {
            const int arity = int(sources.size());
            return emit(isa_.extreme(step.op, step.dtype, arity, false), Kind::repeatable, into,
                        sources);
        };
        for (int value : values) {
            if (sources.size() == max_arity) sources = {combine(temporary(step.dtype))};
            sources.push_back(read(value));
        }
        return combine(result);
    }

    // Try to do "any" of a comparison in one call, which writes no truth values.
    bool search(int value, int operand) {
        if (value < inputs_ || uses(value) > 1) return false;
        const Step& step = spec_.steps[value - inputs_];
        std::vector<int> sources;
        for (int source : step.values) sources.push_back(read(source));
        const Op op = without_greater(step.op, sources);
        const RowFunction function = isa_.any_holds(op, places_[sources[0]].dtype);
        if (function) emit(function, Kind::other, operand, sources);
        return function != nullptr;
    }

    void fold(int operand) {
        const Output& output = output_of(operand);
        if (output.fold == Reduction::any && search(output.value, operand)) return;
        const Reduction op = plain(*output.fold);
        int source = read(output.value);
        if (!isa_.reducer(op, places_[source].dtype, output.dtype).along) {
            source = convert(source, output.dtype);
        }
        emit(isa_.reducer(op, places_[source].dtype, output.dtype).along, Kind::other, operand,
             {source});
    }

    void store_all() {
        std::vector<std::pair<int, int>> pending;
        const auto count = std::count_if(spec_.outputs.begin(), spec_.outputs.end(),
                                         [](const Output& output) { return !output.fold; });
        for (int operand = inputs_; operand < operands_; ++operand) {
            const Output& output = output_of(operand);
            if (output.fold || where_[output.value] == operand) continue;
            int source = output.value < inputs_ ? output.value : where_[output.value];
            if (output.value < inputs_ && places_[source].dtype == DType::boolean) {
                // Outputs hold 0 or 1, whatever the input held.
                const int bytes = read(output.value);
                const bool direct = stores_ == Stores::direct && contiguous(operand);
                source = emit(isa_.cast(DType::boolean, DType::boolean), Kind::repeatable,
                              direct ? operand : temporary(DType::boolean), {bytes});
                if (direct) continue;
            } else if (output.value < inputs_ && stores_ != Stores::direct) {
                source = read(output.value);
                if (source < operands_ && count > 1)
                    source = move(temporary(places_[source].dtype), source);
            }
            pending.emplace_back(operand, source);
        }
        for (const auto& [operand, source] : pending) {
            const bool long_rows = geometry_.columns.length * size_at(operand) >= 16 * cache_line;
            if (stores_ == Stores::streaming && long_rows && contiguous(operand)) {
                emit(isa_.stream(size_at(operand)), Kind::move, operand, {source});
                listing_.streams = true;
            } else {
                move(operand, source);
            }
        }
    }

    void drop_unneeded() {
        for (int operand = inputs_; operand < operands_; ++operand) {
            places_[operand].outputs = 1ull << operand;
        }
        for (auto call = calls_.rbegin(); call != calls_.rend(); ++call) {
            for (int source : call->sources)
                places_[source].outputs |= places_[call->result].outputs;
        }
        std::erase_if(calls_, [&](const Call& call) { return places_[call.result].outputs == 0; });
        for (int index = 0; index < int(calls_.size()); ++index) {
            for (int source : calls_[index].sources) places_[source].last_read = index;
        }
    }

    void find_hazards() {
        const bool overlapping_tails =
            geometry_.flat || (!single() && geometry_.columns.length % isa_.vector_bytes != 0);
        for (int index = 0; index < int(calls_.size()); ++index) {
            const int output = calls_[index].result;
            if (output >= operands_) continue;
            // The accumulator of a fold is written at the very end.
            if (output_of(output).fold) continue;
            const bool safe_in_place = calls_[index].kind != Kind::other || !overlapping_tails;
            for (int input = 0; input < inputs_; ++input) {
                if (spec_.inputs[input].strides && size_at(input) == size_at(output) &&
                    places_[input].last_read >= index + safe_in_place &&
                    every_axis([=](const Extents& s) { return s[input] == s[output]; })) {
                    listing_.hazards.emplace_back(input, output);
                }
            }
        }
    }

    int take_slot(const Place& place, std::vector<int>& unused) {
        const int size = size_of(place.dtype);
        const auto fits = std::find_if(unused.begin(), unused.end(), [&](int slot) {
            return !place.uniform && listing_.temporaries[slot - operands_].size == size;
        });
        if (fits != unused.end()) {
            const int slot = *fits;
            unused.erase(fits);
            return slot;
        }
        listing_.temporaries.push_back({size, place.uniform});
        const int slot = operands_ + int(listing_.temporaries.size()) - 1;
        require(slot <= 255, "a map has too many values alive at once");
        return slot;
    }

    void assign_slots() {
        for (int operand = 0; operand < operands_; ++operand) places_[operand].slot = operand;
        std::vector<int> unused;
        for (int index = 0; index < int(calls_.size()); ++index) {
            const Call& call = calls_[index];
            Place& result = places_[call.result];
            if (result.slot < 0) result.slot = take_slot(result, unused);
            const bool flat = geometry_.flat && call.kind != Kind::move;
            Instruction instruction{call.function, {uint8(result.slot)}, flat, result.outputs};
            for (size_t i = 0; i < call.sources.size(); ++i) {
                Place& source = places_[call.sources[i]];
                instruction.args[i + 1] = uint8(source.slot);
                if (source.slot >= operands_ && !source.uniform && source.last_read == index) {
                    unused.push_back(source.slot);
                    source.last_read = -1;
                }
            }
            (result.uniform ? listing_.once : listing_.each_tile).push_back(instruction);
            if (!result.uniform) listing_.cost += cost_of(call);
        }
    }

    double cost_of(const Call& call) const {
        const int source = call.sources[0];
        const double vectors =
            double(std::max(size_at(call.result), size_at(source))) / isa_.vector_bytes;
        if (call.kind != Kind::move) {
            const bool halves = size_at(source) == 2 && places_[source].dtype >= DType::float16;
            return vectors * (halves ? 3 : 0.5);
        }
        double cost = 0;
        for (int place : {call.result, source}) {
            if (place >= operands_ || contiguous(place)) continue;
            const int64 step = std::abs(geometry_.columns.strides[place]);
            cost += step == 0 ? 0 : step < cache_line || geometry_.transposed ? 0.3 : 2;
        }
        return cost;
    }

    const InstructionSet& isa_;
    const MapSpec& spec_;
    const Geometry& geometry_;
    const Stores stores_;
    const int inputs_, operands_;
    std::vector<int> where_;  // The place of each value.
    std::vector<Place> places_;
    std::vector<Call> calls_;
    Listing listing_;
};

}  // namespace

Listing compile(const InstructionSet& isa, const MapSpec& spec, const Geometry& geometry,
                Stores stores) {
    return Compiler(isa, spec, geometry, stores).compile();
}

std::vector<Accumulator> accumulators(const InstructionSet& isa, const MapSpec& spec) {
    std::vector<Accumulator> found;
    for (size_t i = 0; i < spec.outputs.size(); ++i) {
        const Output& output = spec.outputs[i];
        if (!output.fold) continue;
        const Reducer merge = isa.reducer(plain(*output.fold), output.dtype, output.dtype);
        found.push_back({int(spec.inputs.size() + i), size_of(output.dtype), merge, {}});
        if (output.dtype == DType::boolean) found.back().decided = !merge.identity;
    }
    return found;
}

}  // namespace srt::cpu
