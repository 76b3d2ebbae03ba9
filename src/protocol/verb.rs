//! What the user asked for.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    TagSend,
    ActiveSend,
    StreamSend,
    StreamShutdown,
    Put,
    Get,
    Atomic,
    TagReceive,
    StreamReceive,
    ActiveReceive,
    Probe,
    Claim,
    ActiveClaim,
    /// One key's pieces of a batch.
    Part,
    Flush,
    Ready,
    Close,
    Closed,
    Connect,
    Accept,
    Revoke,
    LeaseEnd,
    Register,
}

impl Verb {
    pub fn name(self) -> &'static str {
        match self {
            Self::TagSend => "tagged send",
            Self::ActiveSend => "active send",
            Self::StreamSend => "stream send",
            Self::StreamShutdown => "stream shutdown",
            Self::Put => "put",
            Self::Get => "get",
            Self::Atomic => "atomic",
            Self::TagReceive => "tagged receive",
            Self::StreamReceive => "stream receive",
            Self::ActiveReceive | Self::ActiveClaim => "active receive",
            Self::Probe => "probe",
            Self::Claim => "claim",
            Self::Part => "batch",
            Self::Flush => "flush",
            Self::Ready => "wait for readiness",
            Self::Close => "close",
            Self::Closed => "wait for the close",
            Self::Connect => "connect",
            Self::Accept => "accept",
            Self::Revoke => "revoke",
            Self::LeaseEnd => "wait for a lease's end",
            Self::Register => "registration",
        }
    }

    /// Whether it reaches the peer's memory.
    #[inline(always)]
    pub fn is_access(self) -> bool {
        matches!(self, Self::Put | Self::Get | Self::Atomic)
    }

    /// Whether a flush or a close waits for it.
    #[inline]
    pub fn is_outbound(self) -> bool {
        self as u8 <= Self::Atomic as u8
    }
}
