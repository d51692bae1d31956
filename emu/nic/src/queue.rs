//! Rings of WQEs, and the counts that doorbells keep for them.

use std::collections::VecDeque;

use qedr_emu_api::{RecordKind, RingInfo, Violation};
use qedr_hsi::ELEMENT_BYTES;
use zerocopy::FromBytes;

use crate::host::Host;
use crate::recovery::RecoveryRecord;

pub type Element = [u8; ELEMENT_BYTES];

/// A kind of WQE.
pub trait Wqe: Sized {
    const KIND: RecordKind;
    const MALFORMED: Violation;

    /// How many elements the WQE that starts with `first` has, if that is a possible number.
    fn elements(first: &Element) -> Option<usize>;
    fn decode(image: &[Element]) -> Option<Self>;
    /// Stands for a WQE that could not be read, and fails when its turn comes.
    fn unreadable() -> Self;

    /// The size that a WQE gives for the one before it.
    fn previous_elements(_first: &Element) -> Option<usize> {
        None
    }
}

/// The WQEs that the provider has posted and the NIC has not finished.
///
/// They are read and checked when the doorbell is stored, even if the NIC does not hear it.
pub struct Queue<W> {
    /// An icid, or an SRQ's id.
    pub id: u16,
    pub ring: RingInfo,
    pub record: RecoveryRecord,
    /// Each with its number of elements, oldest first.
    wqes: VecDeque<(W, usize)>,
    /// How many of the newest ones the NIC has not heard of.
    unheard: usize,
    unfinished_elements: usize,
    elements_read: u64,
    finished: u16,
    newest_image: Vec<Element>,
    /// Set once it is no longer known where a WQE starts.
    lost: bool,
}

impl<W: Wqe> Queue<W> {
    pub fn new(id: u16, ring: RingInfo) -> Self {
        Self {
            id,
            ring,
            record: RecoveryRecord::default(),
            wqes: VecDeque::new(),
            unheard: 0,
            unfinished_elements: 0,
            elements_read: 0,
            finished: 0,
            newest_image: Vec::new(),
            lost: false,
        }
    }

    /// Starts again at the ring's first element and at count 0.
    pub fn reset(&mut self) {
        *self = Self { record: self.record, ..Self::new(self.id, self.ring) };
    }

    /// The count in the last doorbell.
    pub fn posted(&self) -> u16 {
        self.finished.wrapping_add(self.wqes.len() as u16)
    }

    pub fn finished(&self) -> u16 {
        self.finished
    }

    pub fn unfinished(&self) -> usize {
        self.wqes.len()
    }

    pub fn elements_read(&self) -> u64 {
        self.elements_read
    }

    /// Reads the WQEs up to a producer count, and returns how many that was.
    pub fn read_up_to(&mut self, host: &mut dyn Host, producer: u16) -> usize {
        let (id, posted) = (self.id, self.posted());
        let Ok(new) = usize::try_from(producer.wrapping_sub(posted) as i16) else {
            let details = format_args!("queue {id} went from {posted} to {producer}");
            host.violation(Violation::ProducerWentBack, details);
            return 0;
        };
        if self.wqes.len() + new > self.capacity() {
            self.overrun(host);
            return 0;
        }
        for _ in 0..new {
            let before = self.elements_read;
            let wqe = if self.lost { None } else { self.read_wqe(host) };
            let elements = (self.elements_read - before) as usize;
            self.wqes.push_back((wqe.unwrap_or_else(W::unreadable), elements));
        }
        self.unheard += new;
        new
    }

    /// Lets the NIC act on the WQEs up to a producer count, if they have been posted.
    pub fn hear(&mut self, producer: u16) {
        self.unheard = self.unheard.min(self.posted().wrapping_sub(producer).into());
    }

    /// How many WQEs the NIC can act on.
    pub fn heard(&self) -> usize {
        self.wqes.len() - self.unheard
    }

    /// The `index`th oldest of those.
    pub fn get(&self, index: usize) -> Option<&W> {
        (index < self.heard()).then(|| &self.wqes[index].0)
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut W> {
        (index < self.heard()).then(|| &mut self.wqes[index].0)
    }

    /// The WQE that was read last, and its bytes.
    pub fn newest(&mut self) -> Option<(&mut W, &[Element])> {
        self.wqes.back_mut().map(|(wqe, _)| (wqe, &self.newest_image[..]))
    }

    pub fn finish_one(&mut self) -> Option<W> {
        self.get(0)?;
        let (wqe, elements) = self.wqes.pop_front()?;
        self.unfinished_elements -= elements;
        self.finished = self.finished.wrapping_add(1);
        Some(wqe)
    }

    /// Finishes all that the NIC has heard of, and tells whether there were any.
    pub fn finish_all(&mut self) -> bool {
        std::iter::from_fn(|| self.finish_one()).count() != 0
    }

    fn capacity(&self) -> usize {
        self.ring.bytes as usize / ELEMENT_BYTES
    }

    fn offset(&self) -> u64 {
        self.elements_read * ELEMENT_BYTES as u64 % self.ring.bytes
    }

    fn read_element(&mut self, host: &dyn Host) -> Element {
        let mut element = Element::default();
        // Zeros, from a ring that is no longer mapped, make a malformed WQE.
        let _ = host.read(self.ring.address + self.offset(), &mut element);
        self.elements_read += 1;
        self.unfinished_elements += 1;
        self.newest_image.push(element);
        element
    }

    fn read_wqe(&mut self, host: &mut dyn Host) -> Option<W> {
        let (id, offset, previous) = (self.id, self.offset(), self.newest_image.len());
        self.newest_image.clear();
        let first = self.read_element(host);
        let elements = W::elements(&first);
        for _ in 1..elements.unwrap_or(1) {
            self.read_element(host);
        }
        host.observe(W::KIND, id, offset as u32, self.newest_image.as_flattened());
        if self.unfinished_elements > self.capacity() {
            self.overrun(host);
            self.lost = true;
            return None;
        }
        self.lost = elements.is_none();
        let wqe = elements.and_then(|_| W::decode(&self.newest_image));
        if wqe.is_none() {
            let image = hex::encode(self.newest_image.as_flattened());
            host.violation(W::MALFORMED, format_args!("queue {id}, byte {offset}: {image}"));
        } else if let Some(stated) = W::previous_elements(&first).filter(|size| *size != previous) {
            let details = format_args!("queue {id}, byte {offset}: {stated} for {previous}");
            host.violation(Violation::WrongPrevWqeSize, details);
        }
        wqe
    }

    fn overrun(&self, host: &mut dyn Host) {
        let (id, capacity) = (self.id, self.capacity());
        host.violation(Violation::RingOverrun, format_args!("queue {id} has {capacity} elements"));
    }
}

/// An element as one of the 16-byte wire structs.
pub fn view<T: FromBytes>(element: &Element) -> T {
    const { assert!(size_of::<T>() == ELEMENT_BYTES) };
    T::read_from_bytes(element).unwrap_or_else(|_| unreachable!())
}
