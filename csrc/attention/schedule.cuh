// Divides the keys among the blocks, on the device: a stream-K schedule.
//
// The requests' costs are laid end to end on a line, and worker w takes its w-th equal share. A share thus
// holds whole requests, and at its ends parts of others, which leave partial results to be merged. Every
// block works this out for itself from the lengths, so there is no plan to store or to wait for.
// A request with many query tokens stands on the line as several pieces, each like a request of its own.
#pragma once

#include "attention/request.cuh"

namespace decodeops::attention {

// Under batch_invariant, chunk c of a request always goes to split c mod fixed_splits, and shares take
// whole splits. The batch then decides only which block computes a split, and never what it adds up.
constexpr int kChunkTiles = 32;
constexpr int kMaxFixedSplits = 32;
constexpr int kMaxWorkers = 256;  // As many parts as a warp of merge_splits loads at once

struct Extent {
  int grains;  // At least 1, so that somebody writes an empty request's result
  int parts;   // Splits that have keys, under batch_invariant
  int part_cost;

  __device__ int cost() const { return parts * part_cost; }
};

__device__ inline Extent extent_of(const DecodeCall& call, const Request& request) {
  const int first = request.first_tile(), last = max(first, request.end_tile() - 1);
  const int grains = ((last - first) >> call.grain_log2) + 1;
  if (!call.batch_invariant) return {grains, 1, grains + call.segment_cost};
  const int parts = min(call.fixed_splits, last / kChunkTiles - first / kChunkTiles + 1);
  return {grains, parts, ceil_div(grains, parts) + call.segment_cost};
}

// A lane's piece, its place on the line, and what follows it.
struct Placed {
  Request request = {};
  Extent extent = {0, 0, 1};
  int start = 0;
  int next_request = 0, next_piece = 0;

  __device__ int end() const { return start + extent.cost(); }
};

// A warp's way along the line, 32 pieces at a time.
struct Line {
  int request = 0, position = 0;  // The next request, and where its next piece starts
  int length = 0;                 // Known after the first place()
  int piece = 0;

  // Rounding down keeps equal requests in equal parts, if the cost between them is 1.
  __device__ int share_start(const DecodeCall& call, int worker) const {
    const int each = call.workers.divide(length);
    return worker * each + call.workers.divide(worker * (length - each * call.workers.value));
  }

  // Starts at, or a little before, a worker's share.
  __device__ static Line near_share(const DecodeCall& call, int worker) {
    if (call.requests <= (call.has_pieces() ? 0 : kWarpSize)) return {};
    const int per_lane = ceil_div<unsigned>(call.requests, kWarpSize);
    const int team_log2 = max(0, __clz(call.requests - 1) - 27);  // Lanes that share a request's pieces
    const int team_size = 1 << team_log2, first = (lane_id() >> team_log2) * per_lane;
    int cost = 0;
#pragma unroll 1
    for (int i = first; i < min(call.requests, first + per_lane); ++i) {
      const Request request = load_request(call, i);
#pragma unroll 1
      for (int piece = lane_id() & (team_size - 1); piece < request.pieces(call); piece += team_size)
        cost += extent_of(call, request.piece(call, piece)).cost();
    }
    const int end = inclusive_sum(cost);
    Line line = {0, 0, length_of(call, end)};
    const int team = __popc(__ballot_sync(kAllLanes, end <= line.share_start(call, worker))) >> team_log2;
    line.request = team << team_log2 < kWarpSize ? team * per_lane : call.requests;
    line.position = from_lane(end - cost, team << team_log2);
    return line;
  }

  // There must be a request.
  __device__ Placed place(const DecodeCall& call) {
    Placed mine;
    mine.request = load_request(call, min(request + lane_id(), call.requests - 1));
    mine.next_request = request + lane_id() + 1;
    const bool exists = call.has_pieces() ? take_piece(call, mine) : mine.next_request <= call.requests;
    mine.extent = extent_of(call, mine.request);
    if (!exists) mine.extent = {0, 0, 1};
    const int end = position + inclusive_sum(mine.extent.cost());
    mine.start = end - mine.extent.cost();
    if (length == 0) length = length_of(call, end);
    return mine;
  }

  __device__ void pass(const Placed& mine, int pieces) {
    request = from_lane(mine.next_request, pieces - 1);
    piece = from_lane(mine.next_piece, pieces - 1);
    position = from_lane(mine.end(), pieces - 1);
  }

 private:
  // The lanes come with a request each, and leave with the next 32 pieces.
  __device__ bool take_piece(const DecodeCall& call, Placed& mine) const {
    const int pieces = mine.request.pieces(call), end = inclusive_sum(pieces) - piece;
    const int owner = __popc(sum_lanes(end < kWarpSize ? 1u << end : 0) << (kWarpSize - 1 - lane_id()));
    const int number = lane_id() - from_lane(end - pieces, owner),
              left = from_lane(end, owner) - lane_id() - 1;
    int words[sizeof(Request) / sizeof(int)];
    memcpy(words, &mine.request, sizeof(Request));
#pragma unroll
    for (int& word : words) word = from_lane(word, owner);
    // Early and late pieces alternate. Such pairs all cost the same, so shares more often hold whole pieces.
    mine.request =
        bits_as<Request>(at<Request>(words)).piece(call, number % 2 ? number / 2 : left + number / 2);
    mine.next_request = request + owner + (left == 0), mine.next_piece = left == 0 ? 0 : number + 1;
    return request + owner < call.requests;
  }

  __device__ static int length_of(const DecodeCall& call, int end) {
    // Nothing follows the last request, so no more than 1 of its cost of finishing is shared out.
    const int total = from_lane(end, kWarpSize - 1) - (call.batch_invariant ? 0 : call.segment_cost - 1);
    return max(total, call.min_share * call.workers.value);
  }
};

// A worker has two scratch slots: for a request that it takes over, and for one that it hands on. Under
// batch_invariant each part has a place for every token of the call instead.
__device__ inline int worker_slot(const DecodeCall& call, int worker, bool starts_request) {
  return (2 * worker + starts_request) * call.piece_tokens.value;
}

// The tiles of one request that one block attends to.
struct alignas(16) Segment {
  int first_tile, end_tile;
  int first_warp;  // With few rows the warps take turns at the tiles, on from the segment before
  int slot;        // For the partial result, or kWhole
  Request request;

  static constexpr int kWhole = -1;

  __device__ int end_key() const { return min(request.length, end_tile * kTileKeys); }

  __device__ int first_tile_of(const DecodeCall& call, int warp) const {
    return first_tile + ((warp - first_warp) & (call.step_tiles - 1));
  }
};

// The same place in a block's next step, which jumps over the chunks of other splits.
__device__ inline int tile_after(const DecodeCall& call, int tile) {
  tile += call.step_tiles;
  return (tile & (kChunkTiles - 1)) < call.step_tiles ? tile + (call.fixed_splits - 1) * kChunkTiles : tile;
}

// A way through a segment, a step at a time. Even a segment without keys has one step.
struct Steps {
  const DecodeCall& call;
  const Segment& segment;
  int tile = uniform(segment.first_tile);
  const int end_tile = uniform(segment.end_tile);

  __device__ bool is_last() const { return tile_after(call, tile) >= end_tile; }
  __device__ void next() { tile = tile_after(call, tile); }
};

// For a warp that scores kKeys keys at each step. Latent attention has no cap or slopes.
template <int kKeys, bool kHasOptions = true, bool kSharesScale = false>
struct ScoredSteps : Steps {
  const int prefix = uniform(segment.request.prefix),
            first_plain = uniform(segment.request.length - call.window);
  const int end_plain = uniform(min(segment.end_key(), segment.request.prefix + !call.tree_mask.data));

  template <class Scores, class RowOf, class OffsetOf>
  __device__ void to_logits(Scores& scores, RowOf row_of, int lane_key, OffsetOf offset_of) const {
    const Logits logits = {kHasOptions ? call.soft_cap * kLog2E : 0, kHasOptions && call.alibi_slopes.data,
                           call.tree_mask.data ? prefix : Logits::kNoTree, kSharesScale};
    const int first = tile * kTileKeys;
    logits(scores, first_plain <= first && first + kKeys <= end_plain, row_of, first + lane_key, offset_of);
  }
};

// A block's place in the grid.
struct Place {
  int kv_head, first_row, worker;
};

// A block's next segments, in shared memory. A load from global memory would queue behind every copy in
// flight, so the other warps learn all that they need from here.
struct WorkList {
  static constexpr int kCapacity = kMaxFixedSplits;

  Segment segments[kCapacity];
  SplitRequest splits[2];  // In this list or those before it, by slot
  int count;
  bool is_last;

  // By one warp.
  __device__ bool equals(const WorkList& other) const {
    bool same = count == other.count && is_last == other.is_last;
    for (size_t i = lane_id(); same && i < count * sizeof(Segment) / sizeof(int); i += kWarpSize)
      same = reinterpret_cast<const int*>(segments)[i] == reinterpret_cast<const int*>(other.segments)[i];
    return !__any_sync(kAllLanes, !same);
  }

  // By one warp, a lane to a piece.
  __device__ void fill(const DecodeCall& call, Line& line, int worker, int first_row) {
    if (call.requests == 0) {
      if (lane_id() == 0) count = 0, is_last = true;
      return;
    }
    if (lane_id() < 2 && line.position <= line.share_start(call, worker)) splits[lane_id()] = {};
    __syncwarp();
    Placed mine;
    int share_start, share_end;
    for (int earlier;; line.pass(mine, earlier)) {
      mine = line.place(call);
      share_start = line.share_start(call, worker), share_end = line.share_start(call, worker + 1);
      earlier = __popc(__ballot_sync(kAllLanes, mine.end() <= share_start));
      if (earlier == 0 ||
          __any_sync(kAllLanes, mine.end() >= share_end || mine.next_request >= call.requests))
        break;
    }
    const Request& request = mine.request;
    const Extent& extent = mine.extent;
    const int begin = max(0, share_start - mine.start), end = share_end - mine.start;
    const bool takes_part =
        (end > 0) & (begin < extent.cost()) & (first_row < request.q_len * call.group.value);

    int listed, pieces = kWarpSize;
    if (call.batch_invariant) {
      // A split belongs to the share that it starts in.
      const int first = ceil_div(begin, extent.part_cost);
      const int parts = takes_part ? min(extent.parts, ceil_div(end, extent.part_cost)) - first : 0;
      listed = inclusive_sum(parts);
      pieces = __popc(__ballot_sync(kAllLanes, listed <= kCapacity));
#pragma unroll 1
      for (int i = 0; i < parts && listed <= kCapacity; ++i) {
        const int slot = extent.parts == 1 ? Segment::kWhole : (first + i) * call.tokens + request.q_begin;
        const int chunk = request.first_tile() / kChunkTiles + first + i;
        segments[listed - parts + i] = {chunk * kChunkTiles, request.end_tile(), 0, slot, request};
      }
    } else {
      const bool has_segment = takes_part && begin < extent.grains;
      listed = __popc(__ballot_sync(kAllLanes, has_segment) << (kWarpSize - 1 - lane_id()));
      const bool is_whole = begin == 0 && end >= extent.grains;
      const int origin = request.first_tile();
      if (has_segment) {
        segments[listed - 1] = {
            origin + (begin << call.grain_log2),
            min(origin + (min(end, extent.grains) << call.grain_log2), request.end_tile()),
            mine.start + begin - call.segment_cost * request.index,
            is_whole ? Segment::kWhole : worker_slot(call, worker, begin == 0), request};
      }
      if (has_segment && !is_whole)
        splits[begin == 0] = {request.q_begin, request.q_len, mine.start, extent.grains, line.length};
    }
    line.pass(mine, pieces);
    if (lane_id() == pieces - 1) {
      count = listed;
      is_last = line.request >= call.requests || line.position >= share_end;
    }
  }
};

// The first work list may be a guess, from the lengths as they stand while earlier kernels still run. Work
// starts on it as soon as they end, and the one warp that "plans" checks it meanwhile. A wrong guess writes
// nothing, and is followed by the true one. It lies in shared memory.
template <bool kGuesses>
struct Plan {
  WorkList lists[1 + kGuesses];  // The true one comes first
  Line line;                     // Where the next one starts
  Barrier guess_checked;
  bool guess_holds;

  // By every warp of the block, which all meet here once. Those that do not plan have not yet waited for
  // earlier kernels.
  __device__ void draw_up(const DecodeCall& call, Place place, bool plans) {
    if (!plans) return sync_warps();
#pragma unroll 1
    for (int is_guess = kGuesses; is_guess >= 0; --is_guess) {
      if (!is_guess) wait_for_prior_kernels();
      fill(lists[is_guess], call, Line::near_share(call, place.worker), place);
      if (is_guess == kGuesses) sync_warps();
    }
    if constexpr (kGuesses) {
      const bool same = lists[0].equals(lists[1]);
      if (lane_id() == 0) guess_holds = same;
      guess_checked.arrive();
    }
    announce(call, place);
  }

  __device__ void init() { guess_checked.init_unfenced(kWarpSize); }

  __device__ bool holds(const WorkList& list) {
    if (kGuesses) guess_checked.wait(0);
    return &list == lists || guess_holds;
  }

  // By every warp of the block. `work` also learns how many segments came before.
  template <class Work>
  __device__ void for_each_list(const DecodeCall& call, Place place, bool plans, Work work) {
    const WorkList* current = &lists[kGuesses];
    for (int first = 0;; current = lists) {
      work(*current, first);
      const bool is_done = uniform(holds(*current));
      if (is_done && uniform(current->is_last)) return;
      first += current->count;
      sync_warps();
      if (is_done && plans) fill(lists[0], call, line, place), announce(call, place);
      sync_warps();
    }
  }

 private:
  __device__ void fill(WorkList& list, const DecodeCall& call, Line from, Place place) {
    list.fill(call, from, place.worker, place.first_row);
    if (lane_id() == 0) line = from;
    __syncwarp();
  }

  // merge_splits reads the split requests before its own wait, so it may start only once they are visible.
  __device__ void announce(const DecodeCall& call, Place place) const {
    if (call.split_requests && place.kv_head == 0 && place.first_row == 0) {
      if (!uniform(lists[0].is_last)) return;
      if (lane_id() < 2) call.split_requests[2 * place.worker + lane_id()] = lists[0].splits[lane_id()];
      __threadfence();
      __syncwarp();
    }
    let_next_kernel_start();
  }
};

}  // namespace decodeops::attention
