// What all the shaders share: jobs, buffers and activation functions. Addresses count quads of
// 16 bytes.

requires packed_4x8_integer_dot_product;

struct Weights {
    // The levels of the codes, if they come from a table.
    table: vec4<u32>,
    offset: u32,
    // The size of a block.
    block: u32,
    // From one cluster to the next, or from one bundle.
    stride: u32,
    // Byte 0 is the width of a code, and the rest are the flags of `formats.wgsl`. It is 0 if there
    // is no such matrix.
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
const GATE_ABOVE = 0u;
const GATE_SILU = 1u;
const GATE_GELU = 2u;
// A block of activations is two quads of codes, and one with their scale and the sum of each quad.
const BLOCK_QUADS = 3u;

var<immediate> first_job: u32;
@group(0) @binding(0) var<storage> stored: array<vec4<u32>>;
@group(1) @binding(0) var<storage> jobs: array<Job>;
@group(1) @binding(1) var<storage> lists: array<vec4<u32>>;
@group(1) @binding(2) var<storage> source: array<vec4<u32>>;
@group(1) @binding(3) var<storage, read_write> sink: array<vec4<u32>>;
@group(1) @binding(4) var<storage, read_write> firings: atomic<u32>;

// Where threads leave their sums, to be added in a fixed order.
var<workgroup> stash: array<vec4<f32>, 512>;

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
