// Reading stored blocks, in every format of the kernels.
//
// In a block, one quad of 16 bytes has four columns of four rows. So a thread takes four rows, and
// four neighbouring threads read a whole cache line.

// The flags of `Weights.encoding`.
const HAS_TABLE = 0x100u;
const HAS_MINIMUM = 0x200u;
const HAS_HALVES = 0x400u;
const IS_NESTED = 0x800u;
const SUPERBLOCK_BLOCKS = 8u;
const EACH_BYTE = 0x01010101u;

fn has(weights: Weights, flag: u32) -> bool {
    return (weights.encoding & flag) != 0;
}

fn code_bits(weights: Weights) -> u32 {
    return weights.encoding & 255;
}

// For each stored byte, the values of its two codes, 16 bits apart.
var<workgroup> pairs: array<u32, 256>;
fn entry(table: vec4<u32>, code: u32) -> u32 {
    return extractBits(table[code / 4], code % 4 * 8, 8u);
}

fn load_table(table: vec4<u32>, thread: u32) {
    let low = entry(table, thread % 16);
    for (var byte = thread; byte < 256; byte += THREADS) {
        pairs[byte] = low | (entry(table, byte / 16) << 16);
    }
    workgroupBarrier();
}

// Eight columns of four rows, as int8.
struct Codes {
    low: vec4<u32>,
    high: vec4<u32>,
}

fn look_up(bytes: vec4<u32>) -> vec4<u32> {
    let byte = bytes & vec4(255);
    return vec4(pairs[byte.x], pairs[byte.y], pairs[byte.z], pairs[byte.w]);
}

// Eight columns of four rows, from their 4-bit codes.
fn q4_codes(words: vec4<u32>) -> Codes {
    let front = look_up(words) | (look_up(words >> vec4(8)) << vec4(8));
    let back = look_up(words >> vec4(16)) | (look_up(words >> vec4(24)) << vec4(8));
    return Codes(
        (front & vec4(0xffff)) | (back << vec4(16)),
        (front >> vec4(16)) | (back & vec4(0xffff0000)),
    );
}

// The planes that hold the codes of four rows. A format has one for each bit of a code.
alias Planes = array<vec4<u32>, 8>;

// Where plane 0 has the rows from `4 * quad`, in the block at `at`. The planes end the block.
fn first_plane(weights: Weights, at: u32, quad: u32) -> u32 {
    return at + weights.block - 4 * code_bits(weights) + quad;
}

// It repeats the last plane where the format has no more.
fn load_planes(weights: Weights, at: u32, quad: u32) -> Planes {
    let first = first_plane(weights, at, quad);
    let later = first + 4 * min(vec4(4u, 5, 6, 7), vec4(code_bits(weights) - 1));
    let earlier = min(first + vec4(0u, 4, 8, 12), later.xxxx);
    return Planes(
        stored[earlier.x], stored[earlier.y], stored[earlier.z], stored[earlier.w],
        stored[later.x], stored[later.y], stored[later.z], stored[later.w],
    );
}

// `width` bits of each byte of a plane, from bit `lowest`.
fn field(plane: vec4<u32>, lowest: u32, width: u32) -> vec4<u32> {
    return (plane >> vec4(lowest)) & vec4(((1u << width) - 1) * EACH_BYTE);
}

// The codes of columns `4 * index` to `4 * index + 3`, as the kernels' `packing.rs` lays them out.
// Only a constant `index` keeps the planes in registers.
fn unpack_codes(bits: u32, planes: Planes, index: u32) -> vec4<u32> {
    switch bits {
        case 2u: {
            return field(planes[index / 4], 2 * (index % 4), 2);
        }
        case 3u: {
            if index < 6 { return field(planes[index / 2], 3 * (index % 2), 3); }
            return field(planes[index - 6], 6, 2) | (field(planes[2], index, 1) << vec4(2));
        }
        case 4u: {
            return field(planes[index / 2], 4 * (index % 2), 4);
        }
        case 5u: {
            if index < 5 { return field(planes[index], 0, 5); }
            let low = field(planes[index - 5], 5, 3);
            if index < 7 { return low | (field(planes[index - 2], 5, 2) << vec4(3)); }
            return low | (field(planes[3], 7, 1) << vec4(3)) | (field(planes[4], 7, 1) << vec4(4));
        }
        case 6u: {
            let first = index / 4 * 3;
            if index % 4 < 3 { return field(planes[first + index % 4], 0, 6); }
            return field(planes[first], 6, 2) | (field(planes[first + 1], 6, 2) << vec4(2))
                | (field(planes[first + 2], 6, 2) << vec4(4));
        }
        case 8u: {
            return planes[index];
        }
        // WGSL demands a default. Zeros make a width without a case fail every test.
        default: {
            return vec4(0u);
        }
    }
}

// Each byte less `2^(bits - 1)`. The top bit is lent to each, so that none borrows from the next.
fn centered(bytes: vec4<u32>, bits: u32) -> vec4<u32> {
    let top = vec4(0x80 * EACH_BYTE);
    return ((bytes | top) - vec4(EACH_BYTE << (bits - 1))) ^ top;
}

// The int8 levels that `codes` stand for.
fn levels(weights: Weights, codes: Codes) -> Codes {
    let bits = code_bits(weights);
    if has(weights, HAS_TABLE) { return q4_codes(codes.low | (codes.high << vec4(4))); }
    if bits == 8 || has(weights, HAS_MINIMUM) { return codes; }
    return Codes(centered(codes.low, bits), centered(codes.high, bits));
}

// The levels of the columns from `8 * strip`.
fn strip_levels(weights: Weights, planes: Planes, strip: u32) -> Codes {
    let bits = code_bits(weights);
    return levels(weights, Codes(unpack_codes(bits, planes, 2 * strip), unpack_codes(bits, planes, 2 * strip + 1)));
}

// The bits of four of the 16 f16 at `at`.
fn load_f16(at: u32, quad: u32) -> vec2<u32> {
    let words = stored[at + quad / 2];
    return select(words.xy, words.zw, quad % 2 == 1);
}

// Small f16 are subnormal, and `unpack2x16float` may flush those to 0.
fn widen_f16(words: vec2<u32>) -> vec4<f32> {
    let bits = words.xxyy >> vec4(0, 16, 0, 16);
    let size = bits & vec4(0x7fff);
    let normal = bitcast<vec4<f32>>((size << vec4(13)) + vec4(112u << 23));
    let magnitude = select(normal, vec4<f32>(size) / 16777216.0, size < vec4(0x400));
    return select(magnitude, -magnitude, (bits & vec4(0x8000)) != vec4(0));
}

// The four signed bytes of `counts`, over 8.
fn eighths(counts: u32) -> vec4<f32> {
    return vec4<f32>(unpack4xI8(counts)) / 8;
}

// The scales and the minimums of four rows, in columns 0 to 15 and in columns 16 to 31.
struct Factors {
    front_scales: vec4<f32>,
    back_scales: vec4<f32>,
    front_minimums: vec4<f32>,
    back_minimums: vec4<f32>,
}

// What a block's factors are made from. A format ignores the fields that it does not have.
struct StoredFactors {
    scale: vec2<u32>,
    minimum: vec2<u32>,
    first_counts: u32,
    second_counts: u32,
}

// Of the block at `at`, whose superblock starts at `units`.
fn load_factors(weights: Weights, units: u32, at: u32, quad: u32) -> StoredFactors {
    let start = select(at, units, has(weights, IS_NESTED));
    return StoredFactors(load_f16(start, quad), load_f16(start + 2, quad), stored[at][quad], stored[at + 1][quad]);
}

fn block_factors(weights: Weights, loaded: StoredFactors) -> Factors {
    let scale = widen_f16(loaded.scale);
    var minimum = vec4(0.0);
    if has(weights, HAS_MINIMUM) { minimum = widen_f16(loaded.minimum); }
    if !has(weights, IS_NESTED) { return Factors(scale, scale, minimum, minimum); }

    let first = loaded.first_counts;
    let second = loaded.second_counts;
    if !has(weights, HAS_HALVES) {
        let scales = scale * eighths(first);
        let minimums = minimum * eighths(second);
        return Factors(scales, scales, minimums, minimums);
    }
    if !has(weights, HAS_MINIMUM) {
        return Factors(scale * eighths(first), scale * eighths(second), minimum, minimum);
    }
    let nibbles = 15 * EACH_BYTE;
    return Factors(
        scale * eighths(first & nibbles),
        scale * eighths(second & nibbles),
        minimum * eighths((first >> 4) & nibbles),
        minimum * eighths((second >> 4) & nibbles),
    );
}

// The size of what a superblock starts with.
fn unit_quads(weights: Weights) -> u32 {
    return select(0u, select(2u, 4u, has(weights, HAS_MINIMUM)), has(weights, IS_NESTED));
}

// The size of a panel of so many blocks.
fn panel_quads(weights: Weights, blocks: u32) -> u32 {
    let superblocks = (blocks + SUPERBLOCK_BLOCKS - 1) / SUPERBLOCK_BLOCKS;
    return superblocks * unit_quads(weights) + blocks * weights.block;
}

// Four rows of a block. `a` to `d` are its strips.
struct Block {
    factors: Factors,
    a: Codes,
    b: Codes,
    c: Codes,
    d: Codes,
}

// Rows from `4 * quad` of the `index`-th block of the panel at `panel`.
fn unpack(weights: Weights, panel: u32, index: u32, quad: u32) -> Block {
    let within = index % SUPERBLOCK_BLOCKS;
    let units = panel + panel_quads(weights, index - within);
    let at = units + unit_quads(weights) + within * weights.block;
    // A GPU moves no load across a branch. So all the loads come before the branches on the format,
    // and the thread waits for memory once for the block.
    let factors = load_factors(weights, units, at, quad);
    let planes = load_planes(weights, at, quad);
    return Block(
        block_factors(weights, factors),
        strip_levels(weights, planes, 0),
        strip_levels(weights, planes, 1),
        strip_levels(weights, planes, 2),
        strip_levels(weights, planes, 3),
    );
}
