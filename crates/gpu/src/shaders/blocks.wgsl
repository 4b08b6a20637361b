// What all the shaders share: jobs, and reading the stored blocks.
//
// Addresses count quads of 16 bytes. In a block, one quad has four columns of four rows, so a
// thread takes four rows, and four neighbouring threads read a whole cache line.

requires packed_4x8_integer_dot_product;

struct Weights {
    // The values of the 4-bit codes.
    table: vec4<u32>,
    offset: u32,
    // The size of a block.
    block: u32,
    // From one cluster to the next, or from one bundle.
    stride: u32,
    // One of the `ENCODING_` constants, or 0 if there is no such matrix.
    encoding: u32,
}

struct Job {
    weights: Weights,
    up: Weights,
    // Where its `count` inputs are in `source`, and its outputs in `sink`.
    inputs: array<u32, 8>,
    count: u32,
    output: u32,
    output_stride: u32,
    // A workgroup makes one group of the outputs, from all the blocks of the inputs.
    groups: u32,
    blocks: u32,
    // How many of each a cluster has. Gate and up stack clusters by rows, and down by columns.
    cluster_groups: u32,
    cluster_blocks: u32,
    // Among the weights: a bias for each neuron, and after those a threshold for each.
    biases: u32,
    // In `lists`: a mask for each input and cluster, or the terms of a sum.
    list: u32,
    // One of the `GATE_` constants.
    gate: u32,
    threshold: f32,
    rectifies_up: u32,
}

const THREADS = 64u;
const ENCODING_Q4 = 1u;
const ENCODING_Q8 = 2u;
const GATE_ABOVE = 0u;
const GATE_SILU = 1u;
const GATE_GELU = 2u;
// A block of activations is two quads of codes, and one that starts with their scale.
const BLOCK_QUADS = 3u;

var<immediate> first_job: u32;
@group(0) @binding(0) var<storage> stored: array<vec4<u32>>;
@group(1) @binding(0) var<storage> jobs: array<Job>;
@group(1) @binding(1) var<storage> lists: array<vec4<u32>>;
@group(1) @binding(2) var<storage> source: array<vec4<u32>>;
@group(1) @binding(3) var<storage, read_write> sink: array<vec4<u32>>;
@group(1) @binding(4) var<storage, read_write> firings: atomic<u32>;

// For each stored byte, the values of its two codes, 16 bits apart.
var<workgroup> pairs: array<u32, 256>;
// Where threads leave their sums, to be added in a fixed order.
var<workgroup> stash: array<vec4<f32>, 512>;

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

// Columns from `8 * strip` and rows from `4 * quad`, of the block at `at`.
fn codes(weights: Weights, at: u32, quad: u32, strip: u32) -> Codes {
    let first = at + 2 + quad;
    switch weights.encoding {
        case ENCODING_Q4: {
            return q4_codes(stored[first + 4 * strip]);
        }
        case ENCODING_Q8: {
            return Codes(stored[first + 8 * strip], stored[first + 8 * strip + 4]);
        }
        // WGSL demands a default. Zeros make an encoding without a case fail every test.
        default: {
            return Codes();
        }
    }
}

// Small scales are subnormal in f16, and `unpack2x16float` may flush those to 0.
fn scales(at: u32, quad: u32) -> vec4<f32> {
    let words = stored[at + quad / 2];
    let bits = select(words.xxyy, words.zzww, quad % 2 == 1) >> vec4(0, 16, 0, 16);
    let size = bits & vec4(0x7fff);
    let normal = bitcast<vec4<f32>>((size << vec4(13)) + vec4(112u << 23));
    let magnitude = select(normal, vec4<f32>(size) / 16777216.0, size < vec4(0x400));
    return select(magnitude, -magnitude, (bits & vec4(0x8000)) != vec4(0));
}

// Four rows of a block.
struct Block {
    scales: vec4<f32>,
    a: Codes,
    b: Codes,
    c: Codes,
    d: Codes,
}

fn unpack(weights: Weights, at: u32, quad: u32) -> Block {
    return Block(
        scales(at, quad),
        codes(weights, at, quad, 0),
        codes(weights, at, quad, 1),
        codes(weights, at, quad, 2),
        codes(weights, at, quad, 3),
    );
}

fn dots(rows: vec4<u32>, inputs: vec4<u32>) -> vec4<i32> {
    return vec4(
        dot4I8Packed(rows.x, inputs.x),
        dot4I8Packed(rows.y, inputs.y),
        dot4I8Packed(rows.z, inputs.z),
        dot4I8Packed(rows.w, inputs.w),
    );
}

// The outputs of gates.
fn open(job: u32, x: vec4<f32>) -> vec4<f32> {
    switch jobs[job].gate {
        case GATE_ABOVE: {
            return select(x, vec4(0.0), x <= vec4(jobs[job].threshold));
        }
        case GATE_SILU: {
            return x / (1 + exp(min(-x, vec4(80.0))));
        }
        case GATE_GELU: {
            // The normal distribution's tail, from formula 26.2.17 of Abramowitz and Stegun.
            let t = 1 / (1 + 0.2316419 * abs(x));
            let series = 0.31938153 + t * (-0.35656378 + t * (1.7814779 + t * (-1.821256 + t * 1.3302745)));
            return max(x, vec4(0.0)) - abs(x) * 0.3989423 * t * series * exp(-0.5 * x * x);
        }
        // WGSL demands a default. Zeros make a gate without a case fail every test.
        default: {
            return vec4(0.0);
        }
    }
}

// What up rows multiply the outputs of their gates by.
fn rectify(job: u32, ups: vec4<f32>) -> vec4<f32> {
    return select(ups, max(ups, vec4(0.0)), jobs[job].rectifies_up != 0);
}
