// Bundles: gates where the predictor picked, up where a gate opened, and down where a neuron fired.
// The other rows are never read.
//
// A row is a panel whose 16 lanes are consecutive blocks: a span of 512 columns. It has one f16
// scale for each block, and no minimum.

// What `fire_rows` leaves for 32 neurons: the mask of those that fired, and their outputs.
const FIRED_QUADS = 9u;
const SPAN_QUADS = 128u;
// The threads that share a row: 4 quads of lanes, by even and odd spans.
const CREW = 8u;

fn without_first(mask: u32, count: u32) -> u32 {
    var rest = mask;
    for (var i = 0u; i < count; i++) {
        rest &= rest - 1;
    }
    return rest;
}

// Half of the columns of four lanes, each with its own block of the input.
fn lane_dots(front: Codes, back: Codes, inputs: vec4<u32>) -> vec4<i32> {
    let a = source[inputs.x];
    let b = source[inputs.y];
    let c = source[inputs.z];
    let d = source[inputs.w];
    return dots(front.low, vec4(a.x, b.x, c.x, d.x)) + dots(front.high, vec4(a.y, b.y, c.y, d.y))
        + dots(back.low, vec4(a.z, b.z, c.z, d.z)) + dots(back.high, vec4(a.w, b.w, c.w, d.w));
}

// Thread `n` gets the product of the input with the group's row `n`, or 0 if that is not in `mask`.
fn row_products(job: u32, weights: Weights, id: vec3<u32>, mask: u32, thread: u32) -> f32 {
    load_table(weights.table, thread);
    let blocks = jobs[job].blocks;
    let input = jobs[job].inputs[id.z];
    let quad = thread % 4;
    // Each crew takes every eighth row of the mask, so that none idles while another works.
    for (var rest = without_first(mask, thread / CREW); rest != 0; rest = without_first(rest, THREADS / CREW)) {
        let neuron = firstTrailingBit(rest);
        let row = weights.offset + (32 * id.y + neuron) * weights.stride;
        var sums = vec4(0.0);
        for (var span = thread / 4 % 2; 16 * span + 4 * quad < blocks; span += 2) {
            let block = unpack(weights, row, span, quad);
            // Past the input's end the weights are 0, so any block will do.
            let at = input + BLOCK_QUADS * min(16 * span + 4 * quad + vec4(0, 1, 2, 3), vec4(blocks - 1));
            let whole = lane_dots(block.a, block.b, at) + lane_dots(block.c, block.d, at + 1);
            let own = vec4(source[at.x + 2].x, source[at.y + 2].x, source[at.z + 2].x, source[at.w + 2].x);
            sums += vec4<f32>(whole) * (block.factors.front_scales * bitcast<vec4<f32>>(own));
        }
        stash[neuron * CREW + thread % CREW] = sums;
    }
    workgroupBarrier();
    var total = vec4(0.0);
    if is_in(mask, thread) {
        for (var i = 0u; i < CREW; i++) {
            total += stash[thread * CREW + i];
        }
    }
    return (total.x + total.y) + (total.z + total.w);
}

fn is_in(mask: u32, thread: u32) -> bool {
    return thread < 32 && extractBits(mask, thread, 1u) != 0;
}

// The masks of the gates that opened, and of the neurons that fired.
var<workgroup> masks: array<atomic<u32>, 2>;
var<workgroup> factors: array<u32, THREADS>;

@compute @workgroup_size(THREADS)
fn fire_rows(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let job = first_job + id.x;
    let groups = jobs[job].groups;
    if id.y >= groups || id.z >= jobs[job].count { return; }
    let size = jobs[job].cluster_groups;
    let picked = lists[jobs[job].list + (id.z * groups + id.y) / size][id.y % size];
    let output = jobs[job].output + id.z * jobs[job].output_stride + id.y * FIRED_QUADS;
    if picked == 0 {
        if thread == 0 { sink[output] = vec4(0); }
        return;
    }
    if thread < 2 { atomicStore(&masks[thread], 0); }

    let own = jobs[job].biases + 8 * id.y + thread % 32 / 4;
    let bias = bitcast<f32>(stored[own][thread % 4]);
    let threshold = bitcast<f32>(stored[own + 8 * groups][thread % 4]);
    var value = open(job, vec4(row_products(job, jobs[job].weights, id, picked, thread) + bias)).x;
    value = select(0.0, value, is_in(picked, thread) && abs(value) > threshold);
    if jobs[job].up.encoding != 0 {
        if value != 0 { atomicOr(&masks[0], 1u << thread); }
        workgroupBarrier();
        value *= rectify(job, vec4(row_products(job, jobs[job].up, id, atomicLoad(&masks[0]), thread))).x;
    }
    if value != 0 { atomicOr(&masks[1], 1u << thread); }
    factors[thread] = bitcast<u32>(value);
    workgroupBarrier();
    if thread < 8 {
        let at = 4 * thread;
        sink[output + 1 + thread] = vec4(factors[at], factors[at + 1], factors[at + 2], factors[at + 3]);
    } else if thread == 8 {
        let fired = atomicLoad(&masks[1]);
        sink[output] = vec4(fired);
        atomicAdd(&firings, countOneBits(fired));
    }
}

// Four columns of each of four lanes.
fn scaled(words: vec4<u32>, by: vec4<f32>) -> mat4x4<f32> {
    return mat4x4(
        vec4<f32>(unpack4xI8(words.x)) * by.x,
        vec4<f32>(unpack4xI8(words.y)) * by.y,
        vec4<f32>(unpack4xI8(words.z)) * by.z,
        vec4<f32>(unpack4xI8(words.w)) * by.w,
    );
}

// The levels of one strip of the block at `at`, from only the planes that have it. The codes of a
// row have 4 or 8 bits.
fn row_strip(weights: Weights, at: u32, quad: u32, strip: u32) -> Codes {
    let planes = code_bits(weights) / 4;
    let first = first_plane(weights, at, quad) + 4 * planes * strip;
    let front = stored[first];
    let back = stored[first + 4 * (planes - 1)];
    if planes == 2 { return Codes(front, back); }
    return levels(weights, Codes(field(front, 0, 4), field(front, 4, 4)));
}

// Down, as an axpy. A workgroup makes one span: its threads are 4 quads of lanes, by 4 strips of
// their columns, by 4 slices of the neurons.
@compute @workgroup_size(THREADS)
fn add_rows(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let job = first_job + id.x;
    if id.y >= jobs[job].groups || id.z >= jobs[job].count { return; }
    let weights = jobs[job].weights;
    load_table(weights.table, thread);
    let quad = thread % 4;
    let strip = thread / 4 % 4;
    var low: mat4x4<f32>;
    var high: mat4x4<f32>;
    for (var group = thread / 16; group < jobs[job].blocks; group += 4) {
        let fired = jobs[job].inputs[id.z] + group * FIRED_QUADS;
        for (var rest = source[fired].x; rest != 0; rest &= rest - 1) {
            let neuron = firstTrailingBit(rest);
            let at = weights.offset + (32 * group + neuron) * weights.stride + id.y * weights.block;
            let scales = load_f16(at, quad);
            let output = bitcast<f32>(source[fired + 1 + neuron / 4][neuron % 4]);
            let own = row_strip(weights, at, quad, strip);
            let by = widen_f16(scales) * output;
            low += scaled(own.low, by);
            high += scaled(own.high, by);
        }
    }
    let first = thread / 16 * SPAN_QUADS + 32 * quad + 2 * strip;
    stash[first] = low[0];
    stash[first + 1] = high[0];
    stash[first + 8] = low[1];
    stash[first + 9] = high[1];
    stash[first + 16] = low[2];
    stash[first + 17] = high[2];
    stash[first + 24] = low[3];
    stash[first + 25] = high[3];
    workgroupBarrier();
    let width = jobs[job].output_stride;
    for (var at = thread; at < SPAN_QUADS && id.y * SPAN_QUADS + at < width; at += THREADS) {
        let sum = (stash[at] + stash[at + SPAN_QUADS]) + (stash[at + 2 * SPAN_QUADS] + stash[at + 3 * SPAN_QUADS]);
        sink[jobs[job].output + id.z * width + id.y * SPAN_QUADS + at] = bitcast<vec4<u32>>(sum);
    }
}
