// Adds up the slabs' outputs, so that only one row for each token goes back to the CPU.

@compute @workgroup_size(THREADS)
fn merge(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let job = first_job + id.x;
    let column = id.y * THREADS + thread;
    if column >= jobs[job].output_stride { return; }
    var sum = vec4(0.0);
    for (var i = 0u; i < jobs[job].count; i++) {
        let term = lists[jobs[job].list + i];
        sum += bitcast<f32>(term.y) * bitcast<vec4<f32>>(source[term.x + column]);
    }
    sink[jobs[job].output + column] = bitcast<vec4<u32>>(sum);
}
