//! Buffers of one size, each of which can give its memory back to the system.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

use crate::{Arena, Buffer};

/// The unit in which the system gives memory and takes it back.
pub fn system_page_bytes() -> usize {
    rustix::param::page_size()
}

/// A row of *places* of one size, in reserved address space. Only a place whose buffer has been
/// taken, and not released since, can take memory.
///
/// A huge page would fill a vacant place too, at a fault or whenever the kernel merges small pages.
/// So huge pages are allowed only below the first vacant place. Small pages can halve a model's speed
/// in a virtual machine, so a shelf that shrinks and grows again has to get its huge pages back.
pub struct Shelf {
    map: Arc<MmapRaw>,
    /// The offset of the first place in `map`.
    start: usize,
    buffer_bytes: usize,
    is_taken: Vec<bool>,
    /// Every place before this range is taken, and every place after it is vacant.
    mixed: Range<usize>,
    /// How many of the first bytes of `map` may be in huge pages.
    huge_bytes: usize,
}

impl Shelf {
    /// Reserves vacant `places` of `buffer_bytes` each, from a multiple of `alignment`.
    pub fn new(places: usize, buffer_bytes: usize, alignment: usize) -> io::Result<Self> {
        // Starting at a huge page's boundary leaves only the shelf's end in small pages.
        let alignment = alignment.max(Arena::HUGE_PAGE);
        let length = places.checked_mul(buffer_bytes).and_then(|all| all.checked_add(alignment));
        let length = length.ok_or(io::ErrorKind::OutOfMemory)?;
        // A shelf has places for the largest budget, which may be more than the device has.
        let map = MmapRaw::from(MmapOptions::new().len(length).no_reserve_swap().map_anon()?);
        let start = map.as_ptr().addr().next_multiple_of(alignment) - map.as_ptr().addr();
        let (map, is_taken) = (Arc::new(map), vec![false; places]);
        system::prepare(&map);
        Ok(Self { map, start, buffer_bytes, is_taken, mixed: 0..0, huge_bytes: 0 })
    }

    /// The size of each buffer.
    pub fn buffer_bytes(&self) -> usize {
        self.buffer_bytes
    }

    /// The buffer of the first vacant place, with any contents. `None` if all are taken.
    pub fn take(&mut self) -> Option<Buffer> {
        let place = self.mixed.start;
        *self.is_taken.get_mut(place)? = true;
        let first_vacant = place + self.is_taken[place..].iter().take_while(|&&is| is).count();
        self.mixed = first_vacant..self.mixed.end.max(first_vacant);
        self.limit_huge_pages();
        // SAFETY: the place lies within the mapping and was vacant, so no buffer has its bytes.
        let mut buffer = unsafe { Buffer::new(&self.map, self.offset(place), self.buffer_bytes) };
        system::reuse(whole_pages(&mut buffer));
        Some(buffer)
    }

    /// Vacates a buffer's place, and gives the system every page that lies wholly within it.
    pub fn release(&mut self, mut buffer: Buffer) {
        let place = self.place_of(&buffer).expect("the buffer is from this shelf");
        self.is_taken[place] = false;
        let last_taken = self.is_taken[..self.mixed.end].iter().rposition(|&is| is);
        self.mixed = self.mixed.start.min(place)..last_taken.map_or(0, |last| last + 1);
        self.limit_huge_pages();
        system::discard(whole_pages(&mut buffer));
        drop(buffer);
        self.renew_vacant_huge_pages(place);
    }

    /// Maps afresh each huge page's range that `place` touches and that is now all vacant. Otherwise
    /// its emptied page table would stay, and later faults there would get small pages.
    fn renew_vacant_huge_pages(&mut self, place: usize) {
        let (base, own) = (self.map.as_ptr().addr(), self.offset(place)..self.offset(place + 1));
        let first = (base + own.start) / Arena::HUGE_PAGE * Arena::HUGE_PAGE;
        for address in (first..base + own.end).step_by(Arena::HUGE_PAGE) {
            let Some(start) = address.checked_sub(base + self.start) else { continue };
            let end = (start + Arena::HUGE_PAGE).div_ceil(self.buffer_bytes);
            if self
                .is_taken
                .get(start / self.buffer_bytes..end)
                .is_some_and(|own| !own.contains(&true))
            {
                // SAFETY: the range lies within places that are vacant, so no buffer has its bytes.
                unsafe {
                    system::renew(&self.map, address - base..address - base + Arena::HUGE_PAGE)
                };
            }
        }
    }

    /// Where a buffer belongs, unless it is from elsewhere.
    pub fn place_of(&self, buffer: &Buffer) -> Option<usize> {
        let offset = buffer.as_ptr().addr().checked_sub(self.map.as_ptr().addr() + self.start)?;
        Some(offset / self.buffer_bytes).filter(|&place| place < self.is_taken.len())
    }

    /// The last place that is taken. Releasing its buffer leaves no gap.
    pub fn last_taken(&self) -> Option<usize> {
        self.mixed.end.checked_sub(1)
    }

    fn offset(&self, place: usize) -> usize {
        self.start + place * self.buffer_bytes
    }

    /// Moves the end of the huge pages to the last boundary before the first vacant place.
    fn limit_huge_pages(&mut self) {
        let base = self.map.as_ptr().addr();
        let boundary = (base + self.offset(self.mixed.start)) / Arena::HUGE_PAGE * Arena::HUGE_PAGE;
        let new = boundary.saturating_sub(base);
        let old = std::mem::replace(&mut self.huge_bytes, new);
        if new != old {
            system::allow_huge_pages(&self.map, old.min(new)..old.max(new), new > old);
        }
        if new > old {
            system::merge_into_huge_pages(&self.map, old..new);
        }
    }
}

/// The part of `bytes` that shares no page of the system's with a neighbour.
fn whole_pages(bytes: &mut [u8]) -> &mut [u8] {
    let (address, page) = (bytes.as_ptr().addr(), system_page_bytes());
    let start = (address.next_multiple_of(page) - address).min(bytes.len());
    let length = (bytes.len() - start) / page * page;
    &mut bytes[start..][..length]
}

#[cfg(any(target_os = "linux", target_os = "android"))]
mod system {
    use std::ops::Range;
    use std::sync::LazyLock;

    use memmap2::MmapRaw;
    use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

    pub const MADV_COLLAPSE: i32 = 25;

    /// Sets up a new mapping. After a fork, a write would copy its page, past the ceiling.
    pub fn prepare(map: &MmapRaw) {
        // SAFETY: this is a hint about a live mapping, and changes none of its contents.
        let _ = unsafe { madvise(map.as_mut_ptr().cast(), map.len(), Advice::LinuxDontFork) };
        allow_huge_pages(map, 0..map.len(), false);
    }

    pub fn allow_huge_pages(map: &MmapRaw, bytes: Range<usize>, is_allowed: bool) {
        let advice = if is_allowed { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        let start = map.as_mut_ptr().wrapping_add(bytes.start);
        // SAFETY: either advice is a hint that changes no contents, wherever it applies.
        let _ = unsafe { madvise(start.cast(), bytes.len(), advice) };
    }

    /// Merges the small pages that are in use now, which the kernel's own thread would take minutes
    /// for. It leaves ranges that were never touched alone, and does nothing before Linux 6.1. On a
    /// phone, finding a free huge page could take long.
    pub fn merge_into_huge_pages(map: &MmapRaw, bytes: Range<usize>) {
        static IS_PHONE: LazyLock<bool> = LazyLock::new(crate::android::is_android);
        if !*IS_PHONE {
            let start = map.as_mut_ptr().wrapping_add(bytes.start);
            // SAFETY: merging pages changes no contents, wherever it applies.
            unsafe { libc::madvise(start.cast(), bytes.len(), MADV_COLLAPSE) };
        }
    }

    /// Replaces a part of the mapping by one that is set up as [`prepare`] would.
    ///
    /// # Safety
    /// `bytes` must be whole pages of `map` that nothing refers to.
    pub unsafe fn renew(map: &MmapRaw, bytes: Range<usize>) {
        let start = map.as_mut_ptr().wrapping_add(bytes.start).cast();
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the caller vouches that the contents may go, and the range stays mapped.
        unsafe {
            // A failure could leave a hole in the mapping, which nothing here could mend.
            mmap_anonymous(start, bytes.len(), access, flags | MapFlags::FIXED)
                .expect("it was mapped");
            let _ = madvise(start, bytes.len(), Advice::LinuxDontFork);
        }
        allow_huge_pages(map, bytes, false);
    }

    /// `MADV_DONTNEED` alone would leave a part of a huge page allocated until memory runs short.
    /// `MADV_FREE` splits that page now.
    pub fn discard(pages: &mut [u8]) {
        for advice in [Advice::LinuxFree, Advice::LinuxDontNeed] {
            // SAFETY: these are whole anonymous pages, borrowed exclusively. They stay mapped, and
            // read as zeros afterwards.
            let _ = unsafe { madvise(pages.as_mut_ptr().cast(), pages.len(), advice) };
        }
    }

    pub fn reuse(_: &mut [u8]) {}
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
mod system {
    use std::ops::Range;

    use memmap2::MmapRaw;

    pub fn prepare(_: &MmapRaw) {}

    pub fn allow_huge_pages(_: &MmapRaw, _: Range<usize>, _: bool) {}

    pub fn merge_into_huge_pages(_: &MmapRaw, _: Range<usize>) {}

    /// # Safety
    /// It does nothing here.
    pub unsafe fn renew(_: &MmapRaw, _: Range<usize>) {}

    /// On macOS only `MADV_FREE_REUSABLE` takes pages out of the process's footprint at once.
    pub fn discard(pages: &mut [u8]) {
        #[cfg(target_os = "macos")]
        let advice = libc::MADV_FREE_REUSABLE;
        #[cfg(not(target_os = "macos"))]
        let advice = libc::MADV_FREE;
        // SAFETY: these are whole anonymous pages, borrowed exclusively. They stay mapped, and
        // nothing reads them before it has written them again.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len(), advice) };
    }

    #[cfg_attr(not(target_os = "macos"), allow(unused_variables))]
    pub fn reuse(pages: &mut [u8]) {
        #[cfg(target_os = "macos")]
        // SAFETY: this only counts the pages as the process's again, and changes no contents.
        unsafe {
            libc::madvise(pages.as_mut_ptr().cast(), pages.len(), libc::MADV_FREE_REUSE)
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_spares_the_neighbours_that_share_its_pages() {
        let mut shelf = Shelf::new(5, system_page_bytes() * 5 / 2, 512).unwrap();
        let mut buffers = Vec::from_iter(std::iter::from_fn(|| shelf.take()));
        buffers.iter_mut().for_each(|buffer| buffer.fill(7));
        for (place, last_taken) in [(3, 4), (1, 4), (4, 2)] {
            let at = buffers.iter().position(|buffer| shelf.place_of(buffer) == Some(place));
            shelf.release(buffers.remove(at.unwrap()));
            assert_eq!(shelf.last_taken(), Some(last_taken));
        }
        assert!(buffers.iter().all(|buffer| buffer.iter().all(|&byte| byte == 7)));
        let again = Vec::from_iter(std::iter::from_fn(|| shelf.take()));
        let places = Vec::from_iter(again.iter().filter_map(|buffer| shelf.place_of(buffer)));
        assert_eq!(places, [1, 3, 4]);
        assert_eq!(shelf.place_of(&Arena::new(64, 64).unwrap().take(64)), None);
    }

    /// QEMU answers `mincore` for the host's pages, which may be smaller than its guest's.
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    #[test]
    fn only_taken_places_are_resident_even_with_huge_pages() {
        const BYTES: usize = 54 << 12;
        use system::MADV_COLLAPSE;
        let resident_bytes = |shelf: &Shelf| {
            let (start, length) = (shelf.map.as_mut_ptr().cast(), shelf.map.len());
            let mut flags = vec![0u8; length.div_ceil(system_page_bytes())];
            for offset in (0..length).step_by(Arena::HUGE_PAGE / 2) {
                let huge = (shelf.map.as_ptr().addr() + offset).next_multiple_of(Arena::HUGE_PAGE);
                if huge + Arena::HUGE_PAGE <= shelf.map.as_ptr().addr() + length {
                    // SAFETY: merging small pages, as the kernel may at any time, keeps contents.
                    unsafe { libc::madvise(huge as *mut _, Arena::HUGE_PAGE, MADV_COLLAPSE) };
                }
            }
            // SAFETY: the mapping is live, and `flags` has a byte for each of its pages.
            assert_eq!(unsafe { libc::mincore(start, length, flags.as_mut_ptr()) }, 0);
            flags.iter().filter(|&&flag| flag & 1 == 1).count() * system_page_bytes()
        };
        let mut shelf = Shelf::new(80, BYTES, 4096).unwrap();
        let mut buffers = Vec::from_iter((0..50).map(|_| shelf.take().unwrap()));
        buffers.iter_mut().for_each(|buffer| buffer.fill(1));
        assert_eq!(resident_bytes(&shelf), 50 * BYTES);
        for index in [49, 20, 21, 3] {
            shelf.release(buffers.remove(index));
            assert_eq!(resident_bytes(&shelf), buffers.len() * BYTES);
        }
        for _ in 0..10 {
            buffers.extend(shelf.take());
            buffers.last_mut().unwrap().fill(1);
            assert_eq!(resident_bytes(&shelf), buffers.len() * BYTES);
        }
    }
}
