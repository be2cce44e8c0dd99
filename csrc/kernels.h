// What each instruction set provides: single-threaded kernels over one row or one block.
// The schedules (the .cpp files beside this one) own the threads and the scratch memory.
//
// This header is compiled with every set of flags, so it holds no function bodies: the linker keeps
// one copy of an inline function, and that copy could be the AVX-512 one.
#pragma once

#include <cstdint>

namespace ic {

using std::int32_t;
using std::int64_t;

// Mirrored by DTYPES in backends/native.py, but for the last, which only the C interface gives.
enum class Dtype : int64_t { f32, bf16, f16, i32, i64, u8, q8_0 };

// A q8_0 row is contiguous blocks of an fp16 scale and int8 codes. Its tensor's strides count bytes.
constexpr int64_t kQ8Block = 32, kQ8BlockBytes = 2 + kQ8Block;

// Mirrored by FORMATS in cache/formats.py, which says what the bytes are.
enum class Format : int64_t { plain, fp8, mxfp4, int8, fp8_mla, fp8_v4, fp8_v41, nvfp4_v41 };

constexpr int64_t kMaxLanes = 16;     // floats in the widest vector; scratch is padded to it
constexpr int64_t kScoreBlock = 64;   // keys scored together: a multiple of every tile's width
constexpr int64_t kMaxQueries = 48;   // queries scored together
constexpr int64_t kMaxScanHeads = 4;  // heads to a group for which keys are scored without packing
constexpr int64_t kSegment = 256;     // selected keys that share one softmax maximum
constexpr int64_t kValueTile = 64;    // value columns in the widest tile
constexpr int64_t kFilterStep = 256;  // scores filtered between two checks for a full shortlist

// The most heads and rows that `attend_few_heads` and grouped attention take at a time.
constexpr int64_t kMaxFewHeads = 16, kFewHeadsStep = 64;

// One strided row of an input. The stride is in bytes.
struct Row {
  const char* data;
  int64_t size, stride;
  Dtype dtype;
};

// Where one key is stored. One on a page that does not exist has no data.
struct Key {
  const char *data, *scales;
};

// How all the keys of a call are stored. `dtype` and `stride`, in bytes, are those of plain elements.
struct Coding {
  Format format;
  Dtype dtype;
  int64_t size, stride;
};

// Keys to fetch into cache, a few at a time, while others are scored.
struct Ahead {
  const Key *next, *end;
  int64_t bytes;
};

// An indexer query as the caller gave it.
struct Query {
  Row first_head;
  int64_t head_step;    // in bytes
  Row weights, bias;    // of all the heads; an absent bias has no data
  int64_t group_slots;  // from one group's heads to the next's, once they are prepared
};

// What turns one head's dot product into its term of a score. The int8 mode has its bias in units of the head's scale.
struct Term {
  float weight, bias;
  int32_t weight_code, start;  // only for the int8 mode: the weight as an integer, and what a dot product starts from
};

// What turns a query's sum into its score.
struct Factors {
  float scale, offset;
};

// One group's heads of some neighbouring queries, ready to score.
// A word is 32 bits of a row of operands: one fp32, two bf16 or four int8.
struct Heads {
  float* rows;       // [queries * per_query, padded] words
  Term* terms;       // [queries * per_query]
  Factors* factors;  // [queries]
  int64_t queries, per_query, head_dim, padded;
};

// The scores of those queries for a block of keys, as the groups add to them in turn.
struct Totals {
  float* scores;  // [queries, kScoreBlock]
  bool is_first_group, is_last_group;
};

// Where the dot products of those heads with a block of keys go, as a row for each head.
struct Dots {
  float* rows;
  int64_t stride;
};

// Up to kScoreBlock keys, transposed so that they lie along the vector lanes.
struct Block {
  float* words;  // [kScoreBlock * padded]
  float* scales;
  float* scratch;  // [(kMaxLanes + 1) * padded]
  int64_t padded;  // the key's size, rounded up to 2 * kMaxLanes
};

// An attention query's heads, transposed so that they lie along the vector lanes.
struct HeadPanels {
  char* panels;  // [heads rounded up to kMaxLanes * words] words
  int64_t heads, words;
};

// An unnormalised softmax over some keys.
struct Partial {
  float* max;      // [heads rounded up to kMaxLanes]
  float* sum;      // the same
  float* values;   // [heads, stride]
  int64_t stride;  // v_dim rounded up to kMaxLanes
};

// One query's few heads and a segment of its latent rows, whose size is a multiple of 2 * kMaxLanes.
struct FewHeads {
  const float* q;  // contiguous operands
  int64_t heads;
  float scale;
  Coding coding;
  const Key* keys;
  int64_t count;
  Ahead ahead;  // the rows that will be attended to next
};

// One head's largest logit, and its sum of exp(logit - max).
struct Softmax {
  float max, sum;
};

// A few selected rows of one group, and the heads of one query that read them.
struct Visit {
  const char* const* rows;  // contiguous; valid up to a multiple of four
  const char* const* next;  // as many again, to fetch into cache
  int64_t count;
  Dtype dtype;    // that of the engine's operands, or else bf16 or fp16
  int64_t width;  // of a row and a head, which are a multiple of kMaxLanes words; or of a head's sums
  int64_t heads;
};

// A few heads' running softmax over the rows that they have met.
struct Running {
  float* values;  // [heads, width]: the sums of weight * value
  float* sums;    // [heads, kMaxLanes]: those of the weights, by lane
  float* peaks;   // [heads]: the largest logits, to which the weights are relative
  int64_t width;
};

// Rows that lie `step` bytes apart.
struct EvenRows {
  const char* first;
  int64_t step, count;
};

// Keys of a row's scores, in position order. `sort_keys` are integers that order as the scores do.
struct Shortlist {
  int32_t* sort_keys;
  int32_t* positions;
  int64_t count;
};

// The indexer's kernels for one kind of arithmetic.
struct Scoring {
  // `out` starts at the query's first group. Scratch holds a padded key, and the padded heads three times.
  void (*prepare)(const Query& query, float* scratch, const Heads& out);
  void (*pack)(Coding coding, const Key* keys, int64_t count, const Block& out);
  // Scores the block's first `keys` keys.
  void (*score)(const Heads& heads, const Block& block, int64_t keys, Ahead& ahead, const Totals& totals);
};

// An estimate is within `residual * the key's residual + norm * the key's norm + kUnderflow` of the score.
// docs/internals/selection.md has the proof. For a query or a key that it does not cover, these are NaN.
struct ErrorSlopes {
  float residual, norm;
};

// For each of some keys, the length of what rounding took from it, and its own.
struct KeyNorms {
  float *residuals, *norms;
};

constexpr float kUnderflow = 0x1p-40f;
constexpr int64_t kMaxEstimatedHeads = 128, kMaxEstimatedDim = 1024;  // the proof's limits

// Scores estimated in integers, for ungrouped keys without a bias.
struct Estimating {
  int64_t per_word;  // codes
  // Scratch holds 3 * heads * (head_dim + heads) floats, with both sizes rounded up to kMaxLanes.
  ErrorSlopes (*prepare)(const Query& query, float* scratch, const Heads& out);
  // As in Scoring. `pack` writes the norms of whole vectors of keys.
  void (*pack)(Coding coding, const Key* keys, int64_t count, const Block& out, KeyNorms norms);
  void (*score)(const Heads& heads, const Block& block, int64_t keys, Ahead& ahead, const Totals& totals);
  // Lists the keys whose score may reach `floor`, and returns how many. It may write a vector more.
  int64_t (*contenders)(const float* estimates, KeyNorms norms, int64_t count, ErrorSlopes slopes, float floor,
                        int32_t* out);
};

// The kernels that depend on the type in which floating operands are multiplied.
struct Engine {
  Dtype operand;
  int64_t few_heads;  // the most for which `attend_few_heads` beats `attend`
  Scoring scoring, biased_fp8_scoring;
  // As `pack` and `score`, for one query and kScoreBlock contiguous floating keys of a multiple of 16 bytes.
  void (*scan)(const Heads& heads, Dtype dtype, const Key* keys, Ahead& ahead, const Totals& totals);
  // As `score` and `scan`, but they write each head's dot products with the whole block, and need no terms.
  void (*block_dots)(const Heads& heads, const Block& block, int64_t keys, Ahead& ahead, const Dots& out);
  void (*scan_dots)(const Heads& heads, Dtype dtype, const Key* keys, Ahead& ahead, const Dots& out);
  // As `pack` and `score`, for one query without a bias, whose heads are also in `panels`.
  // A whole block has kScoreBlock keys, none of them missing.
  void (*score_one_query)(const Heads& heads, HeadPanels panels, Coding coding, const Key* keys, int64_t count,
                          bool is_whole, const Block& scratch, Ahead ahead, const Totals& totals);
  // Copies a row as contiguous operands, padded with zero to a whole word.
  void (*stage)(Row row, char* out);
  // The same for an attention row in any format.
  void (*decode)(Coding coding, Key key, char* out);
  // Fills query.panels from rows of operands that lie `stride` bytes apart.
  void (*pack)(const char* rows, int64_t stride, HeadPanels query);
  // Attends to 1..kSegment rows. Scratch holds kSegment * (padded heads + kValueTile) floats.
  void (*attend)(HeadPanels query, const char* const* rows, int64_t count, int64_t v_dim, float scale, float* scratch,
                 Partial out);
  // As `attend`. Scratch holds kFewHeadsStep rows of operands.
  void (*attend_few_heads)(const FewHeads& task, float* scratch, Partial out);
  // The two halves of a visit in grouped attention. `weights` [heads, kFewHeadsStep words] are operands.
  // weights[head][i] = exp(scale * q[head] . rows[i] - the head's peak), once that has been raised to them.
  void (*weigh_rows)(const Visit& visit, const float* q, float scale, const Running& running, float* weights);
  // sums[head] += weights[head][i] * rows[i], in order.
  void (*add_rows)(const Visit& visit, const float* weights, float* sums);
};

struct LayerKernels;
struct BackwardKernels;

struct Kernels {
  const char* name;
  const Engine* fp32;
  const Engine* bf16;  // null without bf16 dot instructions
  Scoring int8, biased_int8;
  const Estimating* estimating;        // null without integer dot products
  const Estimating* finer_estimating;  // in 12 bits, where the first is in 8 and the set has both
  // The best `k` finite scores. `out` has room for `capacity` + kFilterStep + 4 * kMaxLanes entries,
  // and `capacity` exceeds k or is at least `count`.
  void (*top)(const float* scores, int64_t count, int64_t k, int64_t capacity, Shortlist& out);
  // Cuts the list to its best `k`. It needs 4 * kMaxLanes entries of room past the end.
  void (*keep_best)(Shortlist& list, int64_t k);
  // Writes exp(dot * scale - max), or NaN where that logit is not finite, and returns the sum of the others. `weights`
  // may be `dots`. It spoils `dots`, writes 2 * kMaxLanes floats past the end of both, and fetches the row `later`.
  float (*exponentiate)(float* dots, int64_t count, float scale, const float* later, float* weights);
  // scores += weights * factor, with -inf for NaN. It reads a vector of weights past the end.
  void (*add_weights)(const float* weights, int64_t count, float factor, float* scores);
  // The addresses of some rows, whose number is a multiple of kMaxLanes. False if one of them does not exist,
  // or if the step is not a 32-bit number.
  bool (*find_rows)(EvenRows rows, const int32_t* positions, int64_t count, const char** out);
  // Adds `part` to `total`.
  void (*merge)(Partial total, Partial part, int64_t heads, int64_t v_dim);
  // out = values * factor, as fp32 or bf16.
  void (*store_scaled)(const float* values, int64_t count, float factor, Dtype dtype, char* out);
  const LayerKernels* layer;
  const BackwardKernels* backward;
  // Runs only multiply-adds on operands of 4, 2 or 1 bytes, and returns how many. 0 if the set has none such.
  int64_t (*peak_flops)(int64_t operand_bytes, int64_t rounds);
};

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx2_vnni { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512_vnni { extern const Kernels kernels; }
namespace avx512_bf16 { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace neon_dot { extern const Kernels kernels; }
namespace neon_bf16 { extern const Kernels kernels; }

}  // namespace ic
