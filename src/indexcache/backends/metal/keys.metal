// Finding and decoding keys. cache/formats.py describes the bytes, and numbers the formats.

constant constexpr long kPlain = 0, kFp8 = 1, kMxfp4 = 2, kInt8 = 3, kFp8Mla = 4, kFp8V41 = 6, kNvfp4V41 = 7;
constant constexpr int kTileKeys = 32;

struct Keys {
  Layout pages;  // [page][token][group][column]
  Layout table, requests;
  long format, head_dim, scale_bytes, length;
};

// Offsets, in elements of the pages, of a key's data and scales. A key that does not exist has data -1.
struct Key {
  long data, scales;
};

inline Key locate(constant Keys& keys, device const uchar* table, long request, long position, long key_group) {
  Key key = {-1, 0};
  if (position < 0 || position >= keys.length) return key;
  long page = request, token = position;
  const long tokens = keys.pages.size[1];
  if (keys.table.dtype != kAbsent) {
    if (request < 0 || request >= keys.table.size[0]) return key;
    token = long(uint(position) % uint(tokens));
    page = read_entry(table, keys.table, request, long(uint(position) / uint(tokens)), 0);
    if (page < 0 || page >= keys.pages.size[0]) return key;
  }
  const long first = page * keys.pages.stride[0] + key_group * keys.pages.stride[2];
  const long step = keys.format == kPlain ? keys.pages.stride[1] : keys.pages.size[3] - keys.scale_bytes;
  key.data = first + token * step;
  key.scales = first + tokens * step + token * keys.scale_bytes;
  return key;
}

// From bytes, since a page's stride need not align them.
inline float read_scale(device const uchar* at) {
  return as_type<float>(uint(at[0]) | uint(at[1]) << 8 | uint(at[2]) << 16 | uint(at[3]) << 24);
}

inline float widen_e4m3(uint code) {
  const uint low = code & 0x7fu;
  const float size = low < 8u ? float(low) / 512.0f : as_type<float>((low << 20) + (120u << 23));
  return low == 0x7fu ? not_a_number() : code > 0x7fu ? -size : size;
}

inline float widen_e2m1(uint code) {
  const uint low = code & 7u;
  const float size = low < 2u ? 0.5f * float(low) : as_type<float>((low << 22) + (126u << 23));
  return code > 7u ? -size : size;
}

// Code 0 stands for 2^-127, which is subnormal, and which the GPU would flush to zero.
inline float times_ue8m0(float value, uint code) {
  if (code == 255u) return not_a_number();
  return (code == 0u ? 0.5f * value : value) * as_type<float>(max(code, 1u) << 23);
}

inline float read_e2m1(device const uchar* pairs, int column) {
  return widen_e2m1((pairs[column / 2] >> (column % 2 * 4)) & 15);
}

// One element, without the one scale of an "fp8" or "int8" key. It is 0 where there is none.
inline float read_element(constant Keys& keys, device const uchar* pages, Key key, int column) {
  if (key.data < 0 || column >= keys.head_dim) return 0.0f;
  if (keys.format == kPlain) return read_float(pages, keys.pages.dtype, key.data + column * keys.pages.stride[3]);
  device const uchar* data = pages + key.data;
  if (keys.format == kFp8) return widen_e4m3(data[column]);
  if (keys.format == kInt8) return float(int(data[column] ^ 0x80) - 0x80);
  if (keys.format == kMxfp4) return times_ue8m0(read_e2m1(data, column), pages[key.scales + column / 32]);
  if (keys.format == kFp8V41) return times_ue8m0(widen_e4m3(data[column]), data[512 + column / 32]);
  if (keys.format == kNvfp4V41) return read_e2m1(data, column) * widen_e4m3(data[256 + column / 16]);

  const bool is_mla = keys.format == kFp8Mla;
  const int codes = int(keys.head_dim) - 64;
  if (column >= codes) {
    device const uchar* pair = data + codes + (is_mla ? 16 : 0) + 2 * (column - codes);
    return as_type<float>(uint(pair[0]) << 16 | uint(pair[1]) << 24);
  }
  const float value = widen_e4m3(data[column]);
  if (is_mla) return value * read_scale(data + 512 + column / 128 * 4);
  return times_ue8m0(value, pages[key.scales + column / 64]);
}
