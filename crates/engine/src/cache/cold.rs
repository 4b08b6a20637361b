//! The cold segment's policy: a segmented LRU over single neurons.
//!
//! A neuron enters on probation, and is protected from its second use on. A burst of neurons that
//! fire once therefore displaces only others on probation. Every operation is O(1), and the
//! bookkeeping is 16 bytes for each slot and 4 for each neuron.

const NONE: u32 = u32::MAX;

/// The lists that an idle slot can be on, in the order in which they give up slots.
const EMPTY: usize = 0;
const PROBATION: usize = 1;
const PROTECTED: usize = 2;
/// The lists are circular, and their sentinels come before the slots.
const LISTS: usize = 3;

#[derive(Clone, Copy)]
struct Node {
    older: u32,
    newer: u32,
    neuron: u32,
    /// The list that the node is on or, while it is pinned, will join.
    list: u8,
}

pub(crate) struct ColdSegment {
    /// The sentinels, and then a node for each slot.
    nodes: Vec<Node>,
    /// For each neuron, the index of its node, or [`NONE`] if no slot holds it.
    node_of_neuron: Vec<u32>,
    /// The number of slots on each list. A pinned slot is on none.
    lengths: [usize; LISTS],
}

impl ColdSegment {
    pub const BYTES_PER_SLOT: usize = size_of::<Node>();
    pub const BYTES_PER_NEURON: usize = size_of::<u32>();

    /// A segment with no slots yet.
    pub fn new(neurons: usize, most_slots: usize) -> Self {
        let mut nodes = Vec::with_capacity(LISTS + most_slots);
        let sentinel = |list| Node { older: list, newer: list, neuron: NONE, list: list as u8 };
        nodes.extend((0..LISTS as u32).map(sentinel));
        Self { nodes, node_of_neuron: vec![NONE; neurons], lengths: [0; LISTS] }
    }

    /// How many more neurons can be pinned.
    pub fn unpinned(&self) -> usize {
        self.lengths.iter().sum()
    }

    /// Adds or removes slots at the end. No slot may be pinned.
    pub fn resize(&mut self, slots: usize) {
        while self.nodes.len() > LISTS + slots {
            let last = self.nodes.len() - 1;
            self.unlink(last);
            self.forget(last);
            self.nodes.pop();
        }
        while self.nodes.len() < LISTS + slots {
            self.nodes.push(self.nodes[EMPTY]);
            self.link(self.nodes.len() - 1, EMPTY);
        }
    }

    /// Empties and unpins every slot.
    pub fn clear(&mut self) {
        self.lengths = [0; LISTS];
        for list in 0..LISTS {
            (self.nodes[list].older, self.nodes[list].newer) = (list as u32, list as u32);
        }
        for node in LISTS..self.nodes.len() {
            self.forget(node);
            self.link(node, EMPTY);
        }
    }

    /// Pins the slot that holds `neuron`, if one does. The slot must not be pinned already.
    pub fn pin(&mut self, neuron: usize) -> Option<usize> {
        let node = Some(self.node_of_neuron[neuron]).filter(|&node| node != NONE)? as usize;
        self.unlink(node);
        self.nodes[node].list = PROTECTED as u8;
        Some(node - LISTS)
    }

    /// Pins the least valuable slot, for `neuron` to be read into. Some slot must be unpinned.
    pub fn pin_vacant(&mut self, neuron: usize) -> usize {
        let list = (0..LISTS).find(|&list| self.lengths[list] > 0).expect("an unpinned slot");
        let node = self.nodes[list].newer as usize;
        self.unlink(node);
        self.forget(node);
        (self.nodes[node].neuron, self.nodes[node].list) = (neuron as u32, PROBATION as u8);
        self.node_of_neuron[neuron] = node as u32;
        node - LISTS
    }

    /// Makes a slot the most recent on its list, or empties it if it does not hold a `whole` bundle.
    /// At most four fifths of the slots stay protected.
    pub fn unpin(&mut self, slot: usize, whole: bool) {
        let node = LISTS + slot;
        if !whole {
            self.forget(node);
        }
        self.link(node, if whole { self.nodes[node].list.into() } else { EMPTY });
        if 5 * self.lengths[PROTECTED] > 4 * (self.nodes.len() - LISTS) {
            let oldest = self.nodes[PROTECTED].newer as usize;
            self.unlink(oldest);
            self.link(oldest, PROBATION);
        }
    }

    fn forget(&mut self, node: usize) {
        let neuron = std::mem::replace(&mut self.nodes[node].neuron, NONE);
        if neuron != NONE {
            self.node_of_neuron[neuron as usize] = NONE;
        }
    }

    fn unlink(&mut self, node: usize) {
        let Node { older, newer, list, .. } = self.nodes[node];
        self.nodes[older as usize].newer = newer;
        self.nodes[newer as usize].older = older;
        self.lengths[usize::from(list)] -= 1;
    }

    /// A sentinel's `older` is its list's newest node, and its `newer` the oldest.
    fn link(&mut self, node: usize, list: usize) {
        let older = std::mem::replace(&mut self.nodes[list].older, node as u32);
        self.nodes[older as usize].newer = node as u32;
        self.nodes[node] = Node { older, newer: list as u32, list: list as u8, ..self.nodes[node] };
        self.lengths[list] += 1;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Uses `neuron`, and returns its slot and whether it was there already.
    fn touch(segment: &mut ColdSegment, neuron: usize, whole: bool) -> (usize, bool) {
        let found = segment.pin(neuron);
        let slot = found.unwrap_or_else(|| segment.pin_vacant(neuron));
        segment.unpin(slot, whole || found.is_some());
        (slot, found.is_some())
    }

    #[test]
    fn a_scan_does_not_displace_what_was_used_twice() {
        let mut segment = ColdSegment::new(1000, 10);
        segment.resize(10);
        for neuron in (0..8).chain(0..8).chain(100..1000) {
            touch(&mut segment, neuron, true);
        }
        assert!((0..8).all(|neuron| touch(&mut segment, neuron, true).1));
    }

    proptest! {
        #![proptest_config(crate::property_config())]

        /// The reference keeps two plain lists, oldest first.
        #[test]
        fn it_agrees_with_a_naive_segmented_lru(
            mut size in 1..12usize,
            steps in prop::collection::vec((0..20usize, 0..40usize), 0..300),
        ) {
            let mut segment = ColdSegment::new(20, 12);
            segment.resize(size);
            let (mut probation, mut protected, mut contents) = (vec![], vec![], [None; 12]);
            for (neuron, event) in steps {
                if event < 2 {
                    let kept = if event == 0 { 0 } else { 1 + neuron % 11 };
                    if event == 0 { segment.clear() } else { size = kept }
                    segment.resize(size);
                    contents[kept..].fill(None);
                    for list in [&mut probation, &mut protected] {
                        list.retain(|&neuron| contents.contains(&Some(neuron)));
                    }
                    continue;
                }
                let (whole, known) = (event > 5, contents.contains(&Some(neuron)));
                let (slot, hit) = touch(&mut segment, neuron, whole);
                prop_assert!(hit == known && slot < size && segment.unpinned() == size);
                if hit {
                    prop_assert_eq!(contents[slot], Some(neuron));
                    probation.retain(|&other| other != neuron);
                    protected.retain(|&other| other != neuron);
                    protected.push(neuron);
                } else {
                    let full = probation.len() + protected.len() == size;
                    let list = if probation.is_empty() { &mut protected } else { &mut probation };
                    prop_assert_eq!(contents[slot], full.then(|| list.remove(0)));
                    contents[slot] = whole.then_some(neuron);
                    probation.extend(contents[slot]);
                }
                if 5 * protected.len() > 4 * size {
                    probation.push(protected.remove(0));
                }
            }
        }
    }
}
