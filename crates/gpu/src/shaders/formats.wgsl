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

// `width` bits of each byte of a plane, from bit `lowest`. Plane 0 is at `first`.
fn field(first: u32, plane: u32, lowest: u32, width: u32) -> vec4<u32> {
    return (stored[first + 4 * plane] >> vec4(lowest)) & vec4(((1u << width) - 1) * EACH_BYTE);
}

// The codes of columns `4 * index` to `4 * index + 3`, as the kernels' `packing.rs` lays them out.
fn unpack_codes(bits: u32, first: u32, index: u32) -> vec4<u32> {
    switch bits {
        case 2u: {
            return field(first, index / 4, 2 * (index % 4), 2);
        }
        case 3u: {
            if index < 6 { return field(first, index / 2, 3 * (index % 2), 3); }
            return field(first, index - 6, 6, 2) | (field(first, 2, index, 1) << vec4(2));
        }
        case 4u: {
            return field(first, index / 2, 4 * (index % 2), 4);
        }
        case 5u: {
            if index < 5 { return field(first, index, 0, 5); }
            let low = field(first, index - 5, 5, 3);
            if index < 7 { return low | (field(first, index - 2, 5, 2) << vec4(3)); }
            return low | (field(first, 3, 7, 1) << vec4(3)) | (field(first, 4, 7, 1) << vec4(4));
        }
        case 6u: {
            let plane = index / 4 * 3;
            if index % 4 < 3 { return field(first, plane + index % 4, 0, 6); }
            return field(first, plane, 6, 2) | (field(first, plane + 1, 6, 2) << vec4(2))
                | (field(first, plane + 2, 6, 2) << vec4(4));
        }
        case 8u: {
            return stored[first + 4 * index];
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

// The levels of columns from `8 * strip` and rows from `4 * quad`, of the block at `at`.
fn codes(weights: Weights, at: u32, quad: u32, strip: u32) -> Codes {
    let bits = weights.encoding & 255;
    // The planes end the block.
    let first = at + weights.block - 4 * bits + quad;
    if bits == 4 && has(weights, HAS_TABLE) { return q4_codes(stored[first + 4 * strip]); }
    let low = unpack_codes(bits, first, 2 * strip);
    let high = unpack_codes(bits, first, 2 * strip + 1);
    if has(weights, HAS_TABLE) { return q4_codes(low | (high << vec4(4))); }
    if bits == 8 || has(weights, HAS_MINIMUM) { return Codes(low, high); }
    return Codes(centered(low, bits), centered(high, bits));
}

// Four of the 16 f16 at `at`. Small ones are subnormal, and `unpack2x16float` may flush those to 0.
fn widen_f16(at: u32, quad: u32) -> vec4<f32> {
    let words = stored[at + quad / 2];
    let bits = select(words.xxyy, words.zzww, quad % 2 == 1) >> vec4(0, 16, 0, 16);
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

// The factors of the block at `at`, whose superblock starts at `units`.
fn block_factors(weights: Weights, units: u32, at: u32, quad: u32) -> Factors {
    let start = select(at, units, has(weights, IS_NESTED));
    let scale = widen_f16(start, quad);
    var minimum = vec4(0.0);
    if has(weights, HAS_MINIMUM) { minimum = widen_f16(start + 2, quad); }
    if !has(weights, IS_NESTED) { return Factors(scale, scale, minimum, minimum); }

    let first = stored[at][quad];
    // In a block with only one run of counts, the second is codes, which count for nothing below.
    let second = stored[at + 1][quad];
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
    return Block(
        block_factors(weights, units, at, quad),
        codes(weights, at, quad, 0),
        codes(weights, at, quad, 1),
        codes(weights, at, quad, 2),
        codes(weights, at, quad, 3),
    );
}
