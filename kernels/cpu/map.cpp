// Elementwise work: an interpreter that calls row functions on tiles small enough to stay in L1.

#include <algorithm>
#include <atomic>
#include <cstring>

#include "map_plan.h"

namespace srt::cpu {
namespace {

// What the tiles of all operands and temporaries should take together.
constexpr int64 tile_bytes = 32 << 10;
constexpr int64 streaming_tile_bytes = 2 << 10;
// The elements of a tile that only one call sees. Sums count on there being a bound.
constexpr int64 lone_area = 1 << 15;
// Room for the most temporaries that a map can have, with a tile of the least size.
constexpr int64 least_tile = 64;
constexpr int64 scratch_bytes = 192 * least_tile * 8;

void check(const MapSpec& spec) {
    const size_t dims = spec.shape.size();
    require(dims <= max_dims && spec.steps.size() <= max_steps && !spec.outputs.empty() &&
                spec.inputs.size() + spec.outputs.size() <= max_operands,
            "a map has no output, or too many dimensions, operands or steps");
    for (int64 length : spec.shape) require(length > 0, "a map cannot be empty");
    for (const Input& input : spec.inputs) {
        require(!input.strides || input.strides->size() == dims, "an input has the wrong strides");
    }
    int known = int(spec.inputs.size());
    for (const Step& step : spec.steps) {
        const size_t arity = step.op == Op::gradient                             ? 3
                             : step.op == Op::cast || step.op == Op::logical_not ? 1
                                                                                 : 2;
        const bool variadic = step.op == Op::maximum || step.op == Op::minimum;
        require(variadic ? step.values.size() >= arity : step.values.size() == arity,
                "a step has the wrong number of values");
        for (int value : step.values) {
            require(value >= 0 && value < known, "a step must use earlier values");
            require(dtype_of(spec, value) == dtype_of(spec, step.values[0]),
                    "the values of a step must share a dtype");
        }
        const DType result = step.op >= Op::equal ? DType::boolean : dtype_of(spec, step.values[0]);
        require(step.op == Op::cast || step.dtype == result, "a step has the wrong dtype");
        ++known;
    }
    for (const Output& output : spec.outputs) {
        require(output.value >= 0 && output.value < known, "an output names no value");
        require(output.fold || output.strides.size() == dims, "an output has the wrong strides");
    }
}

// An item is one row if tiles span whole rows, and otherwise one tile. Single rows let two kernels
// over the same shape split it at the same place, so each core finds its rows in its own cache.
class Map final : public Kernel {
public:
    Map(const InstructionSet& isa, const MapSpec& spec)
        : isa_(isa), geometry_(arrange(isa, spec)), accumulators_(accumulators(isa, spec)) {
        double elements = 1;
        for (int64 length : spec.shape) elements *= double(length);
        int64 element_bytes = 0;
        const auto add_operand = [&](DType dtype, bool in_memory) {
            const size_t i = operands_.size();
            const int64 step =
                geometry_.columns.length == 1 ? size_of(dtype) : geometry_.columns.strides[i];
            operands_.push_back({geometry_.rows.strides[i], step, in_memory});
            if (in_memory) element_bytes += size_of(dtype);
        };
        for (const Input& input : spec.inputs) add_operand(input.dtype, input.strides.has_value());
        for (const Output& output : spec.outputs)
            add_operand(dtype_of(spec, output.value), !output.fold);
        word_count = int(operands_.size());
        state_size = int64(accumulators_.size());
        traffic = elements * double(element_bytes);

        int widest_output = 0;
        for (const Output& output : spec.outputs) {
            if (!output.fold) widest_output = std::max(widest_output, size_of(output.dtype));
        }

        usual_ = compile(isa, spec, geometry_, Stores::direct);
        if (!usual_.hazards.empty()) in_place_ = compile(isa, spec, geometry_, Stores::deferred);
        if (elements * widest_output >= streaming_bytes && !geometry_.transposed)
            try_streaming(spec);
        choose_tiles(element_bytes, widest_output);
        const double calls = double(usual_.each_tile.size());
        const double rows = elements / double(geometry_.columns.length);
        cost = 10 + 5 * calls + rows * calls + traffic / cache_speed + elements * usual_.cost;
    }

    void run(const uint64* words) const override {
        if (one_call_ && &listing_for(words) == &usual_) {
            Rows slots[max_operands];
            bind_operands(words, slots);
            return run_tile(usual_, slots, ~0ull, geometry_.columns.length, geometry_.rows.length);
        }
        uint64 results[max_operands];
        begin(results);
        interpret(words, results, nullptr, 0, items);
        finish(words, results);
    }

    std::optional<BoundCall> bind(const uint64* words) const override {
        if (!one_call_ || &listing_for(words) != &usual_) return {};
        const Instruction& only = usual_.each_tile[0];
        BoundCall bound{only.function, std::vector<Rows>(word_count), only.args,
                        geometry_.columns.length, geometry_.rows.length};
        if (only.flat) bound.width *= std::exchange(bound.height, 1);
        bind_operands(words, bound.slots.data());
        return bound;
    }

    void begin(uint64* state) const override {
        for (const Accumulator& accumulator : accumulators_) *state++ = accumulator.merge.identity;
    }

    void run_items(const uint64* words, uint64* state, int64 first, int64 end) const override {
        uint64 results[max_operands];
        begin(results);
        interpret(words, results, state, first, end);
        for (size_t i = 0; i < accumulators_.size(); ++i) publish(i, results, state);
    }

    void finish(const uint64* words, uint64* state) const override {
        for (const Accumulator& accumulator : accumulators_) {
            std::memcpy(address(words[accumulator.operand]), state++, accumulator.size);
        }
    }

private:
    struct Operand {
        int64 pitch, step;
        bool in_memory;  // Otherwise a scalar or a fold.
    };

    void try_streaming(const MapSpec& spec) {
        Listing streaming = compile(isa_, spec, geometry_, Stores::streaming);
        if (!streaming.streams) return;
        if (usual_.hazards.empty()) in_place_ = std::move(usual_);
        usual_ = std::move(streaming);
        // An output that is also an input is in the cache already, so it should not stream.
        const int inputs = int(spec.inputs.size());
        for (int output = inputs; output < word_count; ++output) {
            for (int input = 0; input < inputs; ++input) usual_.hazards.emplace_back(input, output);
        }
    }

    void choose_tiles(int64 element_bytes, int64 widest_output) {
        const auto bytes = [](const Listing& listing) {
            int64 sum = 0;
            for (const Temporary& temporary : listing.temporaries) sum += temporary.size;
            return sum;
        };
        const int64 temporaries = std::max(bytes(usual_), bytes(in_place_));
        const int64 width = geometry_.columns.length, height = geometry_.rows.length;
        int64 area = tile_bytes / std::max<int64>(element_bytes + temporaries, 1);
        const bool lone = usual_.temporaries.empty() && usual_.each_tile.size() == 1;
        if (lone && temporaries == 0 && !geometry_.transposed) area = lone_area;
        // Short bursts of loads and of streaming stores overlap in the memory system.
        if (usual_.streams && !lone) area = std::min(area, streaming_tile_bytes / widest_output);
        area = std::max(area / least_tile * least_tile, least_tile);

        tile_width_ = std::min(width, area);
        if (geometry_.transposed && !geometry_.flat) {
            const int64 widest = area / std::min<int64>(height, 64) / least_tile * least_tile;
            tile_width_ = std::min(width, std::max(widest, least_tile));
        }
        scratch_width_ = geometry_.flat ? tile_width_ : round_up(tile_width_, least_tile);
        tile_height_ = std::clamp<int64>(area / scratch_width_, 1, height);
        scratch_area_ = round_up(scratch_width_ * tile_height_, least_tile);

        item_height_ = tile_width_ == width ? 1 : tile_height_;
        items_across_ = divide_up(width, tile_width_);
        items = items_per_plane_ = items_across_ * divide_up(height, item_height_);
        for (const Axis& axis : geometry_.outer) items *= axis.length;
        one_call_ =
            lone && accumulators_.empty() && geometry_.outer.empty() && width * height <= area;
    }

    const Listing& listing_for(const uint64* words) const {
        for (const auto& [input, output] : usual_.hazards) {
            if (words[input] == words[output]) return in_place_;
        }
        return usual_;
    }

    // Merge one of this thread's results into those that all threads share.
    void publish(size_t index, uint64* results, uint64* state) const {
        uint64 seen = __atomic_load_n(&state[index], __ATOMIC_RELAXED), merged;
        do {
            merged = seen;
            call(accumulators_[index].merge.along, {bytes_of(&merged), 0, 0},
                 {bytes_of(&results[index]), 0, 0}, 1);
        } while (merged != seen &&
                 !__atomic_compare_exchange_n(&state[index], &seen, merged, true, __ATOMIC_RELAXED,
                                              __ATOMIC_RELAXED));
    }

    // Whether this thread has just decided one of `outputs`.
    bool decides(uint64 outputs, const uint64* results) const {
        for (const Accumulator& accumulator : accumulators_) {
            if (*results++ == accumulator.decided && outputs >> accumulator.operand & 1)
                return true;
        }
        return false;
    }

    // Start a little before this item next time, in case the deciding element has moved back.
    void remember(int64 item) const {
        const int64 tile = items_across_ == 1 ? tile_height_ : 1;
        const int64 ahead = item - promising_item_.load(std::memory_order_relaxed);
        if (ahead < 0 || ahead > tile)
            promising_item_.store(item - tile, std::memory_order_relaxed);
    }

    // Return those of `outputs` that more elements could still change.
    uint64 undecided(uint64 outputs, uint64* results, uint64* state) const {
        for (size_t i = 0; i < accumulators_.size(); ++i) {
            const Accumulator& accumulator = accumulators_[i];
            const uint64 bit = 1ull << accumulator.operand;
            if (!accumulator.decided || !(outputs & bit)) continue;
            if (results[i] == *accumulator.decided) {
                if (state) __atomic_store_n(&state[i], results[i], __ATOMIC_RELAXED);
                outputs &= ~bit;
            } else if (state &&
                       __atomic_load_n(&state[i], __ATOMIC_RELAXED) == *accumulator.decided) {
                outputs &= ~bit;
            }
        }
        return outputs;
    }

    // Return the first slot after those of the operands.
    Rows* bind_operands(const uint64* word, Rows* slot) const {
        for (const auto& [pitch, step, in_memory] : operands_) {
            *slot++ = {in_memory ? address(*word) : bytes_of(word), pitch, step};
            ++word;
        }
        return slot;
    }

    // Return how many rows to take at a time. A lone call has nothing to leave in the cache.
    int64 rows_at_a_time(const Listing& listing, uint64 outputs) const {
        if (items_across_ > 1 || geometry_.flat || geometry_.transposed) return tile_height_;
        const auto needed = [=](const Instruction& step) { return (step.outputs & outputs) != 0; };
        if (std::ranges::count_if(listing.each_tile, needed) > 1) return tile_height_;
        return std::max(lone_area / tile_width_, tile_height_);
    }

    void interpret(const uint64* words, uint64* results, uint64* state, int64 first,
                   int64 end) const {
        alignas(cache_line) char scratch[scratch_bytes];
        Rows slots[256];
        const Listing& listing = listing_for(words);

        Rows* slot = bind_operands(words, slots);
        for (size_t i = 0; i < accumulators_.size(); ++i) {
            slots[accumulators_[i].operand].data = bytes_of(&results[i]);
        }
        char* unused = scratch;
        for (const auto& [size, uniform] : listing.temporaries) {
            *slot++ = {unused, uniform ? 0 : scratch_width_ * size, size};
            unused += scratch_area_ * size;
        }
        for (const Instruction& fill : listing.once) {
            fill.function(slots, fill.args, tile_width_ * (geometry_.flat ? tile_height_ : 1), 1);
        }

        if (items == 1) {
            run_tile(listing, slots, ~0ull, tile_width_, tile_height_);
        } else {
            char* origins[max_operands];
            for (int i = 0; i < word_count; ++i) origins[i] = slots[i].data;
            int64 start = promising_item_.load(std::memory_order_relaxed);
            if (start <= first || start >= end) start = first;
            run_tiles(listing, slots, origins, results, state, start, end);
            if (start > first) run_tiles(listing, slots, origins, results, state, first, start);
        }
        if (listing.streams) isa_.fence();
    }

    void run_tiles(const Listing& listing, Rows* slots, char* const* origins, uint64* results,
                   uint64* state, int64 item, int64 end) const {
        const int64 width = geometry_.columns.length, height = geometry_.rows.length;
        uint64 outputs = 0;
        for (const Instruction& instruction : listing.each_tile) outputs |= instruction.outputs;
        char* corners[max_operands];

        int64 plane = item / items_per_plane_;
        int64 row = item % items_per_plane_ / items_across_ * item_height_;
        int64 column = item % items_across_ * tile_width_;
        int64 most_rows = rows_at_a_time(listing, outputs);
        for (; item < end; ++plane, row = 0) {
            find_plane(plane, origins, corners);
            while (row < height && item < end) {
                if (const uint64 left = undecided(outputs, results, state); left != outputs) {
                    if (left == 0) return;
                    most_rows = rows_at_a_time(listing, outputs = left);
                }
                int64 rows = std::min(most_rows, height - row);
                if (items_across_ == 1) rows = std::min(rows, end - item);
                for (int i = 0; i < word_count; ++i) {
                    slots[i].data = corners[i] + row * slots[i].pitch + column * slots[i].step;
                }
                run_tile(listing, slots, outputs, std::min(tile_width_, width - column), rows);
                if (decides(outputs, results)) remember(item);
                item += items_across_ == 1 ? rows : 1;
                if ((column += tile_width_) >= width) column = 0, row += rows;
            }
        }
    }

    void find_plane(int64 plane, char* const* origins, char** corners) const {
        std::copy_n(origins, word_count, corners);
        for (auto axis = geometry_.outer.rbegin(); plane > 0; plane /= axis->length, ++axis) {
            const int64 index = plane % axis->length;
            for (int i = 0; i < word_count; ++i) corners[i] += index * axis->strides[i];
        }
    }

    static void run_tile(const Listing& listing, const Rows* slots, uint64 outputs, int64 width,
                         int64 height) {
        for (const Instruction& step : listing.each_tile) {
            if (!(step.outputs & outputs)) continue;
            step.function(slots, step.args, step.flat ? width * height : width,
                          step.flat ? 1 : height);
        }
    }

    const InstructionSet& isa_;
    const Geometry geometry_;
    const std::vector<Accumulator> accumulators_;
    std::vector<Operand> operands_;
    Listing usual_, in_place_;
    bool one_call_;  // Tiny kernels are the most frequent, so they skip the interpreter.
    int64 tile_width_, tile_height_, scratch_width_, scratch_area_;
    int64 item_height_, items_across_, items_per_plane_;
    // In a loop, "any" or "all" tends to be decided near where it was in the round before. Starting
    // there spares the other tiles the work. The order of tiles never changes a result.
    alignas(cache_line) mutable std::atomic<int64> promising_item_ = 0;
};

}  // namespace

KernelPtr make_map(const InstructionSet& isa, const MapSpec& spec) {
    check(spec);
    return std::make_shared<Map>(isa, spec);
}

}  // namespace srt::cpu
