// Reductions over any axes.
//
// The results are cut into *blocks*, whose accumulators stay in L1, and the elements of a block
// into *chunks* of tiles. An item is one chunk of one block. All of that follows from the spec
// alone, so a float sum adds in the same order however many threads there are.

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "kernel.h"

namespace srt::cpu {
namespace {

constexpr int64 max_block = 1024;
constexpr int64 max_tile = 4096;
constexpr int64 chunk_bytes = 256 << 10;
constexpr int64 max_partials = 4 << 20;
// A float sum starts afresh after this many tiles, so that rounding errors do not pile up.
constexpr int64 tiles_per_subtotal = 64;

struct Axis {
    int64 length = 1;
    int64 stride = 0;
    int64 output_strides[2] = {};
};

// Return the axes that matter, densest last and merged where possible.
std::vector<Axis> simplify(std::vector<Axis> axes) {
    std::erase_if(axes, [](const Axis& axis) { return axis.length == 1; });
    std::stable_sort(axes.begin(), axes.end(), [](const Axis& a, const Axis& b) {
        // A broadcast axis goes first, as nothing along it is contiguous.
        return uint64(std::abs(a.stride)) - 1 > uint64(std::abs(b.stride)) - 1;
    });
    for (size_t i = axes.size(); i-- > 1;) {
        const Axis outer = axes[i - 1], inner = axes[i];
        if (outer.stride == inner.stride * inner.length &&
            outer.output_strides[0] == inner.output_strides[0] * inner.length &&
            outer.output_strides[1] == inner.output_strides[1] * inner.length) {
            axes[i].length *= outer.length;
            axes.erase(axes.begin() + (i - 1));
        }
    }
    return axes;
}

// Remove the axis that tiles should follow: the densest, unless it is too short to fill vectors.
Axis take_best(std::vector<Axis>& axes) {
    if (axes.empty()) return {};
    auto best = axes.end() - 1;
    for (auto other = best; other != axes.begin() && best->length < 8;) {
        if ((--other)->length > best->length) best = other;
    }
    const Axis axis = *best;
    axes.erase(best);
    return axis;
}

int64 count(const std::vector<Axis>& axes) {
    int64 product = 1;
    for (const Axis& axis : axes) product *= axis.length;
    return product;
}

// Return the offsets of a numbered point, in the fields for strides.
Axis locate(const std::vector<Axis>& axes, int64 point) {
    Axis offsets;
    for (auto axis = axes.rbegin(); point > 0; point /= axis->length, ++axis) {
        const int64 index = point % axis->length;
        offsets.stride += index * axis->stride;
        for (int i : {0, 1}) offsets.output_strides[i] += index * axis->output_strides[i];
    }
    return offsets;
}

class Reduce final : public Kernel {
public:
    Reduce(const InstructionSet& isa, const ReduceSpec& spec)
        : isa_(isa),
          outputs_(int(spec.output_strides.size())),
          mean_(spec.op == Reduction::mean),
          size_(size_of(spec.dtype)),
          result_size_(size_of(spec.result)) {
        choose_functions(spec);
        choose_tiles(spec);
        word_count = 1 + outputs_;
        items = blocks_ * chunks_;
        state_size = chunks_ > 1 ? items * outputs_ * block_length_ : 0;
        const double results = double(count(kept_) * block_axis_.length);
        const double elements = results * double(reduced_count_);
        traffic = elements * double(size_) + results * double(result_size_ * outputs_);
        const double each = (gathers_ ? 0.3 : 0) + (widen_ || sums_floats_ ? 0.08 : 0);
        cost = 40 + 2 * traffic / cache_speed + elements * each + (across_ ? 0 : 5 * results) +
               20 * double(blocks_) * double(tiles_);
    }

    void run_items(const uint64* words, uint64* state, int64 first, int64 end) const override {
        Accumulators totals;
        for (int64 item = first; item < end; ++item) {
            const int64 block = item / chunks_, start = item % chunks_ * tiles_per_chunk_;
            accumulate(words, block, start, std::min(start + tiles_per_chunk_, tiles_), totals);
            if (chunks_ == 1) write(words, block, totals);
            for (int i = 0; i < outputs_ && chunks_ > 1; ++i) {
                std::memcpy(partial(state, item, i), totals[i],
                            length_of(block) * accumulator_size_);
            }
        }
    }

    void finish(const uint64* words, uint64* state) const override {
        for (int64 block = 0; block < blocks_ && chunks_ > 1; ++block) {
            Accumulators totals;
            const int64 first = block * chunks_, length = length_of(block);
            for (int i = 0; i < outputs_; ++i) {
                // In pairs, which keeps a float sum accurate.
                for (int64 gap = 1; gap < chunks_; gap *= 2) {
                    for (int64 item = first; item + gap < first + chunks_; item += 2 * gap) {
                        call(merge_[i].across, {partial(state, item, i), 0, 0},
                             {partial(state, item + gap, i), 0, 0}, length);
                    }
                }
                std::memcpy(totals[i], partial(state, first, i), length * accumulator_size_);
            }
            write(words, block, totals);
        }
    }

private:
    struct alignas(cache_line) Accumulators {
        char* operator[](int output) { return bytes[output]; }
        char bytes[2][max_block * 8];
    };

    void choose_functions(const ReduceSpec& spec) {
        using enum Reduction;
        const bool sums = spec.op == sum || spec.op == mean;
        const bool truths = spec.op == any || spec.op == all;
        accumulator_ = sums ? spec.accumulator : truths ? DType::boolean : spec.dtype;
        accumulator_size_ = size_of(accumulator_);
        sums_floats_ = sums && accumulator_ >= DType::float32;
        require(!mean_ || sums_floats_, "a mean accumulates in float32 or float64");
        const Reduction ops[] = {sums ? sum : spec.op == max || spec.op == any ? max : min, max};
        for (int i = 0; i < outputs_; ++i) {
            merge_[i] = isa_.reducer(ops[i], accumulator_, accumulator_);
            require(merge_[i].along != nullptr, "a sum cannot accumulate in that dtype");
            reducers_[i] = isa_.reducer(ops[i], spec.dtype, accumulator_);
            if (!reducers_[i].along) {
                reducers_[i] = merge_[i];
                widen_ = isa_.cast(accumulator_, spec.dtype);
            }
        }
        if (spec.op == minmax) reducers_[0].along = isa_.minmax_along(spec.dtype);
        if (spec.result != accumulator_) narrow_ = isa_.cast(spec.result, accumulator_);
    }

    void choose_tiles(const ReduceSpec& spec) {
        for (size_t i = 0; i < spec.kept.size(); ++i) {
            kept_.push_back({spec.kept[i],
                             spec.kept_strides[i],
                             {spec.output_strides.front()[i], spec.output_strides.back()[i]}});
        }
        for (size_t i = 0; i < spec.reduced.size(); ++i) {
            const int64 length = spec.reduced[i], stride = spec.reduced_strides[i];
            if (stride < 0) start_ += (length - 1) * stride;
            reduced_.push_back({length, std::abs(stride)});
        }
        reduced_count_ = count(reduced_);
        if (reduced_count_ == 0) reduced_.clear();
        kept_ = simplify(std::move(kept_));
        reduced_ = simplify(std::move(reduced_));
        block_axis_ = take_best(kept_);
        inner_ = take_best(reduced_);

        const auto rank = [&](const Axis& axis) {
            const int64 distance = axis.stride == 0 ? cache_line : std::abs(axis.stride);
            return std::pair(axis.length < 16 ? 16 - axis.length : 0, distance);
        };
        across_ = block_axis_.length > 1 && rank(block_axis_) < rank(inner_);
        gathers_ = (across_ ? block_axis_ : inner_).stride != size_;
        // Without a stop in scratch memory, only the accumulators have to fit in the cache.
        const bool staged = gathers_ || widen_ || (across_ && outputs_ == 2);
        const int64 area = staged ? max_tile : 4 * max_tile;
        if (across_) {
            const int64 least_rows = std::min<int64>(inner_.length, gathers_ ? 16 : 4);
            block_length_ = std::min({block_axis_.length, max_block, area / least_rows});
            inner_tile_ = std::min({inner_.length, area / block_length_, int64(256)});
        } else {
            // The rows of a strided tile share cache lines, so it should have a few.
            const int64 least_rows = gathers_ ? std::min<int64>(block_axis_.length, 16) : 1;
            inner_tile_ = std::min(inner_.length, area / least_rows);
            if (block_axis_.length == 1) second_ = take_best(reduced_);
            block_length_ = std::min({block_axis_.length, max_block, area / inner_tile_});
            second_tile_ = std::min(second_.length, area / inner_tile_);
        }
        blocks_along_ = divide_up(block_axis_.length, block_length_);
        blocks_ = blocks_along_ * count(kept_);
        inner_tiles_ = divide_up(inner_.length, inner_tile_);
        second_tiles_ = divide_up(second_.length, second_tile_);
        tiles_ = reduced_count_ == 0 ? 0 : inner_tiles_ * second_tiles_ * count(reduced_);

        // Merging is left to one thread, so a chunk must dwarf its accumulators.
        const int64 bytes = std::max(chunk_bytes, 256 * block_length_ * accumulator_size_);
        const int64 most_chunks = std::max<int64>(max_partials / (blocks_ * block_length_), 1);
        tiles_per_chunk_ =
            std::max(divide_up(bytes, block_length_ * inner_tile_ * second_tile_ * size_),
                     divide_up(tiles_, most_chunks));
        chunks_ = std::max<int64>(divide_up(tiles_, tiles_per_chunk_), 1);
    }

    int64 length_of(int64 block) const {
        return std::min(block_length_, block_axis_.length - block % blocks_along_ * block_length_);
    }

    Axis offsets_of(int64 block) const {
        Axis offsets = locate(kept_, block / blocks_along_);
        const int64 index = block % blocks_along_ * block_length_;
        offsets.stride += index * block_axis_.stride;
        for (int i : {0, 1}) offsets.output_strides[i] += index * block_axis_.output_strides[i];
        return offsets;
    }

    char* partial(uint64* state, int64 item, int output) const {
        return bytes_of(state + (item * outputs_ + output) * block_length_);
    }

    void clear(Accumulators& totals, int64 length) const {
        for (int i = 0; i < outputs_; ++i) {
            call(isa_.move(int(accumulator_size_)), {totals[i], 0, accumulator_size_},
                 {bytes_of(&merge_[i].identity), 0, 0}, length);
        }
    }

    void accumulate(const uint64* words, int64 block, int64 first, int64 end,
                    Accumulators& totals) const {
        const int64 length = length_of(block);
        clear(totals, length);
        if (sums_floats_ && end - first > tiles_per_subtotal) {
            // At most `tiles_per_subtotal` parts, each of which is summed in the same way.
            const int64 part =
                std::max(divide_up(end - first, tiles_per_subtotal), tiles_per_subtotal);
            Accumulators subtotals;
            for (; first < end; first += part) {
                accumulate(words, block, first, std::min(first + part, end), subtotals);
                call(merge_[0].across, {totals[0], 0, 0}, {subtotals[0], 0, 0}, length);
            }
            return;
        }
        const int64 origin = start_ + offsets_of(block).stride;
        for (int64 tile = first; tile < end; ++tile) {
            const int64 inner = tile % inner_tiles_ * inner_tile_, rest = tile / inner_tiles_;
            const int64 second = rest % second_tiles_ * second_tile_;
            char* data = address(words[0]) + origin + inner * inner_.stride +
                         second * second_.stride + locate(reduced_, rest / second_tiles_).stride;
            const int64 run = std::min(inner_tile_, inner_.length - inner);
            if (across_) {
                fold({data, inner_.stride, block_axis_.stride}, length, run, totals);
            } else if (block_axis_.length > 1) {
                fold({data, block_axis_.stride, inner_.stride}, run, length, totals);
            } else {
                const int64 rows = std::min(second_tile_, second_.length - second);
                fold({data, second_.stride, inner_.stride}, run, rows, totals);
            }
            if (length == 1 && outputs_ == 1 && accumulator_ == DType::boolean &&
                uint64(*totals[0]) != merge_[0].identity) {
                return;
            }
        }
    }

    // Not inlined, to keep its scratch memory out of the frames of a recursion.
    [[gnu::noinline]] void fold(Rows tile, int64 width, int64 height, Accumulators& totals) const {
        alignas(cache_line) char gathered[max_tile * 8], widened[max_tile * 8];
        if (gathers_) {
            const Rows dense{gathered, width * size_, size_};
            call(isa_.move(int(size_)), dense, tile, width, height);
            tile = dense;
        }
        if (widen_) {
            const Rows wide{widened, width * accumulator_size_, accumulator_size_};
            call(widen_, wide, tile, width, height);
            tile = wide;
        }
        const int64 pitch = block_axis_.length > 1 ? accumulator_size_ : 0;
        const Rows slots[] = {{totals[0], pitch, 0}, tile, {totals[1], pitch, 0}};
        if (across_) {
            for (int i = 0; i < outputs_; ++i)
                call(reducers_[i].across, slots[2 * i], tile, width, height);
        } else {
            static constexpr uint8 args[] = {0, 1, 2};
            reducers_[0].along(slots, args, width, height);
        }
    }

    template <class T> void divide(char* sums, int64 length) const {
        for (int64 i = 0; i < length; ++i) reinterpret_cast<T*>(sums)[i] /= T(reduced_count_);
    }

    void write(const uint64* words, int64 block, Accumulators& totals) const {
        const int64 length = length_of(block);
        const Axis offsets = offsets_of(block);
        if (mean_ && accumulator_ == DType::float32) divide<float>(totals[0], length);
        if (mean_ && accumulator_ == DType::float64) divide<double>(totals[0], length);
        alignas(cache_line) char narrowed[max_block * 8];
        for (int i = 0; i < outputs_; ++i) {
            const Rows results{narrow_ ? narrowed : totals[i], 0, result_size_};
            if (narrow_) call(narrow_, results, {totals[i], 0, accumulator_size_}, length);
            const Rows output{address(words[1 + i]) + offsets.output_strides[i], 0,
                              block_axis_.output_strides[i]};
            call(isa_.move(int(result_size_)), output, results, length);
        }
    }

    const InstructionSet& isa_;
    const int outputs_;
    const bool mean_;
    const int64 size_, result_size_;
    DType accumulator_;
    int64 accumulator_size_;
    bool sums_floats_;
    Reducer reducers_[2], merge_[2];
    RowFunction widen_ = nullptr, narrow_ = nullptr;

    // A tile spans `inner_`, which is reduced, and either `block_axis_`, which is kept, or else
    // `second_`, which is reduced too. The other axes are in `kept_` and `reduced_`.
    Axis inner_, block_axis_, second_;
    std::vector<Axis> kept_, reduced_;
    bool across_;  // Vectors run along `block_axis_`, not along `inner_`.
    bool gathers_;
    int64 start_ = 0, reduced_count_;
    int64 block_length_, blocks_along_, blocks_;
    int64 inner_tile_, inner_tiles_, second_tile_ = 1, second_tiles_;
    int64 tiles_, tiles_per_chunk_, chunks_;
};

}  // namespace

KernelPtr make_reduce(const InstructionSet& isa, const ReduceSpec& spec) {
    require(spec.output_strides.size() == (spec.op == Reduction::minmax ? 2u : 1u),
            "a reduction has the wrong number of outputs");
    bool consistent = spec.kept.size() == spec.kept_strides.size() &&
                      spec.reduced.size() == spec.reduced_strides.size();
    for (const Extents& strides : spec.output_strides)
        consistent &= strides.size() == spec.kept.size();
    require(consistent, "a reduction has the wrong strides");
    for (int64 length : spec.kept) require(length > 0, "a reduction must have results");
    for (int64 length : spec.reduced) require(length >= 0, "a length cannot be negative");
    return std::make_shared<Reduce>(isa, spec);
}

}  // namespace srt::cpu
