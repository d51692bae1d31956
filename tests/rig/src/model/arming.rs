//! The program's armings, the NIC's events, and the doorbells between, which may be dropped.

const SOLICITED: u8 = 0x08;
pub const ANY: u8 = 0x10;

#[derive(Default)]
pub struct Arming {
    /// What doorbells must repeat until an event is read, unless there `is_evidence`.
    repeated: u8,
    /// A CQE has shown that the NIC has had the latest arming since before it was written.
    is_evidence: bool,
    armed_at: u32,
    /// Its own doorbell has come, so any more with flags are repeats.
    is_rung: bool,
    is_sleeper: bool,
    /// The widest arming that the NIC has raised no event since.
    owed: u8,
    /// What the NIC holds.
    held: u8,
    unread: u32,
    pub is_dropping: bool,
    /// The NIC was given flags that no arming of the program's accounts for, so an event that the
    /// program reads may be any arming's.
    has_spare_events: bool,
    /// A replay of the record armed the NIC for an event that was not owed.
    was_armed_by_kernel: bool,
    /// The provider may arm once more, if the event that the program reads finds the CQ empty.
    may_arm_again: bool,
    /// How many CQEs had been polled when the last event was read. As on the stock provider, the
    /// record may keep a spent arming until another is polled.
    polled_at_event: Option<u32>,
}

impl Arming {
    pub fn arm(&mut self, solicited_only: bool, consumed: u32) {
        self.repeated = if solicited_only { SOLICITED } else { ANY };
        self.has_spare_events |= self.owed != 0 || self.unread > 0;
        (self.owed, self.is_evidence) = (self.owed.max(self.repeated), false);
        (self.armed_at, self.is_rung, self.may_arm_again) = (consumed, false, false);
    }

    pub fn welcomes_signals(&self) -> bool {
        !self.is_sleeper && (self.repeated == 0 || self.is_evidence)
    }

    /// A request that was posted after the arming has completed.
    pub fn note_evidence(&mut self) {
        self.is_evidence |= self.repeated == ANY;
    }

    /// The NIC writes a lap past an arming's count only after it has heard a later doorbell.
    pub fn note_count(&mut self, consumed: u32, slots: u32) {
        if consumed > self.armed_at + slots {
            self.note_evidence();
        }
    }

    pub fn hear(&mut self, flags: u8, stock_doorbells: bool) {
        if std::mem::take(&mut self.may_arm_again) && flags != 0 {
            (self.repeated, self.is_evidence, self.has_spare_events) = (flags, false, true);
        }
        let is_spent = flags == 0 && self.is_evidence && !stock_doorbells;
        assert!(flags == self.repeated || is_spent, "a doorbell has the flags {flags:#x}");
        self.has_spare_events |= flags != 0 && std::mem::replace(&mut self.is_rung, true);
        if !self.is_dropping {
            self.held = self.held.max(flags);
        }
    }

    /// Only errors are solicited here.
    pub fn write_cqe(&mut self, is_solicited: bool) {
        if self.held == ANY || self.held == SOLICITED && is_solicited {
            (self.held, self.owed, self.unread) = (0, 0, self.unread + 1);
        }
    }

    /// False if there is none.
    pub fn read_event(&mut self, polled: u32) -> bool {
        let Some(unread) = self.unread.checked_sub(1) else { return false };
        (self.may_arm_again, self.polled_at_event) = (self.repeated != 0, Some(polled));
        (self.unread, self.repeated, self.is_sleeper) = (unread, 0, true);
        true
    }

    pub fn recover(&mut self, recorded: u8) {
        if recorded != 0 && (self.owed == 0 || self.held != 0) {
            self.was_armed_by_kernel = true;
        }
        self.has_spare_events |= self.was_armed_by_kernel || recorded > self.owed;
        (self.held, self.is_dropping) = (self.held.max(recorded), false);
    }

    pub fn check_record(&mut self, recorded: u8, polled: u32) {
        self.may_arm_again = false;
        // An event that the kernel's replay caused cannot be told from the program's own.
        let is_safe = self.held.max(recorded) >= self.owed || self.was_armed_by_kernel;
        assert!(is_safe, "a wake-up would be lost");
        let is_over = self.owed == 0 && self.unread == 0 && !self.has_spare_events;
        let may_lag = self.polled_at_event == Some(polled);
        assert!(!is_over || may_lag || recorded == 0, "the record kept a spent arming");
    }
}
