// Matrices and dense clusters, in decode and in prefill.
//
// A workgroup makes 32 rows for up to 8 inputs. Its threads are 8 quads of rows by 8 slices of
// the columns, and each unpacks a block once for all the inputs.

const SLICES = 8u;

fn product(weights: Weights, block: Block, input: u32) -> vec4<f32> {
    let low = source[input];
    let high = source[input + 1];
    let front = dots(block.a.low, low.xxxx) + dots(block.a.high, low.yyyy)
        + dots(block.b.low, low.zzzz) + dots(block.b.high, low.wwww);
    let back = dots(block.c.low, high.xxxx) + dots(block.c.high, high.yyyy)
        + dots(block.d.low, high.zzzz) + dots(block.d.high, high.wwww);
    // The input's scale, and the sums of its two halves' codes.
    let summary = bitcast<vec4<f32>>(source[input + 2]);
    let by = block.factors;
    if !has(weights, HAS_HALVES | HAS_MINIMUM) {
        return vec4<f32>(front + back) * (by.front_scales * summary.x);
    }
    let scaled = vec4<f32>(front) * by.front_scales + vec4<f32>(back) * by.back_scales;
    return (scaled - by.front_minimums * summary.y - by.back_minimums * summary.z) * summary.x;
}

// Thread `8 * i + q` gets quad `q` of the group's rows, for input `i`.
fn products(index: u32, weights: Weights, group: u32, thread: u32) -> vec4<f32> {
    load_table(weights.table, thread);
    let job = jobs[index];
    let quad = thread % 8;
    let slice = thread / 8;
    let panel = group % job.cluster_groups * 2 + quad / 4;
    let start = weights.offset + group / job.cluster_groups * weights.stride
        + panel * panel_quads(weights, job.cluster_blocks);

    // Only constant indices keep the sums in registers.
    var sums: array<vec4<f32>, 8>;
    for (var column = slice; column < job.blocks; column += SLICES) {
        let panel = start + column / job.cluster_blocks * weights.stride;
        let block = unpack(weights, panel, column % job.cluster_blocks, quad % 4);
        let input = column * BLOCK_QUADS;
        sums[0] += product(weights, block, job.inputs[0] + input);
        if job.count == 1 { continue; }
        sums[1] += product(weights, block, job.inputs[1] + input);
        if job.count > 2 { sums[2] += product(weights, block, job.inputs[2] + input); }
        if job.count > 3 { sums[3] += product(weights, block, job.inputs[3] + input); }
        if job.count > 4 { sums[4] += product(weights, block, job.inputs[4] + input); }
        if job.count > 5 { sums[5] += product(weights, block, job.inputs[5] + input); }
        if job.count > 6 { sums[6] += product(weights, block, job.inputs[6] + input); }
        if job.count > 7 { sums[7] += product(weights, block, job.inputs[7] + input); }
    }
    let own = slice * THREADS + quad;
    stash[own] = sums[0];
    stash[own + 8] = sums[1];
    stash[own + 16] = sums[2];
    stash[own + 24] = sums[3];
    stash[own + 32] = sums[4];
    stash[own + 40] = sums[5];
    stash[own + 48] = sums[6];
    stash[own + 56] = sums[7];
    workgroupBarrier();
    var total = vec4(0.0);
    for (var i = 0u; i < SLICES; i++) {
        total += stash[i * THREADS + thread];
    }
    return total;
}

@compute @workgroup_size(THREADS)
fn project(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let job = first_job + id.x;
    if id.y >= jobs[job].groups { return; }
    let sums = products(job, jobs[job].weights, id.y, thread);
    if thread / 8 < jobs[job].count {
        let row = jobs[job].output + thread / 8 * jobs[job].output_stride;
        sink[row + 8 * id.y + thread % 8] = bitcast<vec4<u32>>(sums);
    }
}

var<workgroup> outputs: array<vec4<f32>, THREADS>;

fn pack(at: u32, factor: f32) -> u32 {
    return pack4xI8(vec4<i32>(round(outputs[at] * factor)));
}

fn code_sum(words: vec4<u32>) -> f32 {
    return f32(dot(dots(words, vec4(EACH_BYTE)), vec4(1)));
}

// Gate, up and the activation. A group of neurons is one block of down's input.
@compute @workgroup_size(THREADS)
fn fire(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let job = first_job + id.x;
    if id.y >= jobs[job].groups { return; }
    let biases = bitcast<vec4<f32>>(stored[jobs[job].biases + 8 * id.y + thread % 8]);
    var values = open(job, products(job, jobs[job].weights, id.y, thread) + biases);
    if jobs[job].up.encoding != 0 {
        values *= rectify(job, products(job, jobs[job].up, id.y, thread));
    }
    outputs[thread] = values;
    workgroupBarrier();
    if thread >= jobs[job].count { return; }

    let first = 8 * thread;
    var peaks = vec4(0.0);
    var fired = vec4(0u);
    for (var at = first; at < first + 8; at++) {
        peaks = max(peaks, abs(outputs[at]));
        fired += vec4<u32>(outputs[at] != vec4(0.0));
    }
    let peak = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    let f = select(0.0, 127 / peak, peak > 1e-30);
    let block = jobs[job].output + thread * jobs[job].output_stride + id.y * BLOCK_QUADS;
    let low = vec4(pack(first, f), pack(first + 1, f), pack(first + 2, f), pack(first + 3, f));
    let high = vec4(pack(first + 4, f), pack(first + 5, f), pack(first + 6, f), pack(first + 7, f));
    sink[block] = low;
    sink[block + 1] = high;
    sink[block + 2] = bitcast<vec4<u32>>(vec4(peak / 127, code_sum(low), code_sum(high), 0));
    atomicAdd(&firings, dot(fired, vec4(1u)));
}
