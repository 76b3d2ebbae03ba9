//! The frames. `SPEC.md` says what each means.

use ucp_transport::{Card, Header, Operator, Ticket, Update};

use super::credit::Class;
use super::messages::{Kind, Shape, Verdict};
use crate::Access;
use crate::memory::Refusal;

/// The first word of `Hello` and `Welcome`, whose first two words are the same in every version.
pub(super) const MAGIC: u64 = u64::from_le_bytes(*b"ucp-rs\r\n");
pub(super) const VERSION: u64 = 1;

macro_rules! frames {
    ($($kind:literal $name:ident { $($field:ident: $type:ty),* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) enum Frame {
            $($name { $($field: $type),* },)*
        }

        const _: () = {$(
            let words = 0 $(+ <$type>::WORDS)*;
            assert!(words <= Header::MAX_WORDS);
        )*};

        /// Each frame's number.
        #[expect(non_upper_case_globals, reason = "they have the frames' names")]
        pub(super) mod kind {
            $(pub const $name: u8 = $kind;)*
        }

        impl Frame {
            /// As `decode`, for one kind, whose code alone is left once this is inlined.
            #[inline(always)]
            pub fn decode_if(header: &Header, kind: u8) -> Option<Self> {
                if header.kind == kind { Self::decode(&Header { kind, ..*header }) } else { None }
            }

            #[inline(always)]
            pub fn encode(self) -> Header {
                let mut header = Header::default();
                match self {
                    $(Self::$name { $($field),* } => {
                        header.kind = kind::$name;
                        $($field.write(&mut header);)*
                    })*
                }
                header
            }

            #[inline(always)]
            pub fn decode(header: &Header) -> Option<Self> {
                let mut words = header.words.iter().copied();
                match header.kind {
                    $($kind if usize::from(header.count) == 0 $(+ <$type>::WORDS)* => {
                        Some(Self::$name { $($field: Field::read(&mut words)?),* })
                    })*
                    _ => None,
                }
            }
        }
    };
}

frames! {
    1 Hello { magic: u64, version: u64, worker: u128 }
    2 Welcome { magic: u64, version: u64, worker: u128, secret: u128 }
    3 Offer {}
    4 Answer {}
    5 Decline {}
    6 Confirm {}
    7 Join { secret: u128 }
    8 Accept {}
    9 Reject { incompatible: bool }
    10 Challenge {}
    11 Proof {}

    16 Credit { class: Class, amount: usize, dry: bool }
    17 Flush {}
    18 Flushed { count: u64, refusal: Option<Refusal>, first: u64, last: u64 }
    19 Close {}

    32 Eager { tag: u64 }
    33 Announce { seq: u64, tag: u64, len: usize, ticket: Ticket, kind: Kind }
    34 Withdraw { seq: u64 }
    35 Fetch { seq: u64, attempt: u64, from: usize, lend: bool }
    36 Stop { seq: u64 }
    37 Data { seq: u64, attempt: u64, offset: usize }
    38 Done { seq: u64, verdict: Verdict }
    39 Hasten { below: u64 }
    40 Lent { seq: u64, attempt: u64, len: usize, ticket: Ticket }
    41 Sync { seq: u64, tag: u64 }
    42 Recall { seq: u64 }
    43 Active { id: u64, shape: Shape }
    44 Head { offset: usize, shape: Shape }

    48 Stream {}
    49 StreamLent { from: usize, len: usize, ticket: Ticket }
    50 StreamTaken { pieces: u64, unreadable: bool }
    51 StreamEnd { cut: bool }

    64 Put { name: u128, offset: usize, end: usize, epoch: u64 }
    65 Get { slot: usize, name: u128, offset: usize, len: usize }
    66 GetData { slot: usize, offset: usize }
    67 GetCancel { slot: usize }
    68 Resolve { slot: usize, name: u128 }
    69 Resolved { slot: usize, len: usize, access: Access, writable: bool, ticket: Ticket }
    70 Refused { slot: usize, refusal: Option<Refusal> }
    71 GetList { slot: usize, name: u128 }
    72 Check { slot: usize, name: u128, end: usize }
    73 Update { name: u128, offset: usize, update: Update, epoch: u64 }
    74 FetchUpdate { slot: usize, name: u128, offset: usize, update: Update }
    75 Fetched { slot: usize, old: u64 }
    76 Gate { slot: usize, writable: bool, ticket: Ticket }
    77 Extents { slot: usize }

    80 RailOpen { rail: usize, card: Card }
    81 RailOpened { rail: usize, served: bool, card: Card }
    82 RailShut { rail: usize }
}

/// A value that takes a fixed number of a header's words.
trait Field: Sized {
    const WORDS: usize = 1;

    fn write(self, header: &mut Header);

    fn read(words: &mut impl Iterator<Item = u64>) -> Option<Self>;
}

impl Field for u64 {
    #[inline(always)]
    fn write(self, header: &mut Header) {
        header.words[usize::from(header.count)] = self;
        header.count += 1;
    }

    #[inline(always)]
    fn read(words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        words.next()
    }
}

impl Field for u128 {
    const WORDS: usize = 2;

    #[inline(always)]
    fn write(self, header: &mut Header) {
        (self as u64).write(header);
        ((self >> 64) as u64).write(header);
    }

    #[inline(always)]
    fn read(words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        Some(Self::from(words.next()?) | Self::from(words.next()?) << 64)
    }
}

impl Field for Ticket {
    const WORDS: usize = 3;

    #[inline(always)]
    fn write(self, header: &mut Header) {
        for word in [self.place, self.address, self.stamp] {
            word.write(header);
        }
    }

    #[inline(always)]
    fn read(words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        Some(Self { place: words.next()?, address: words.next()?, stamp: words.next()? })
    }
}

impl Field for Card {
    const WORDS: usize = 3;

    fn write(self, header: &mut Header) {
        self.0.into_iter().for_each(|word| word.write(header));
    }

    fn read(words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        Some(Self([words.next()?, words.next()?, words.next()?]))
    }
}

impl Field for Shape {
    const WORDS: usize = 2;

    #[inline(always)]
    fn write(self, header: &mut Header) {
        self.header.write(header);
        self.parts.write(header);
    }

    #[inline(always)]
    fn read(words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        Some(Self { header: Field::read(words)?, parts: Field::read(words)? })
    }
}

impl Field for Update {
    const WORDS: usize = 3;

    #[inline(always)]
    fn write(self, header: &mut Header) {
        let code = (self.operator as u64) << 1 | u64::from(self.wide);
        [code, self.operand, self.expected].into_iter().for_each(|word| word.write(header));
    }

    #[inline(always)]
    fn read(words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        use Operator::{Add, And, CompareSwap, Or, Swap, Xor};
        let code = words.next()?;
        let operator = *[Add, And, Or, Xor, Swap, CompareSwap].get(code as usize >> 1)?;
        Some(Self {
            operator,
            wide: code & 1 == 1,
            operand: words.next()?,
            expected: words.next()?,
        })
    }
}

macro_rules! words {
    ($($type:ty: $to:expr, $from:expr;)*) => {$(
        impl Field for $type {
            #[inline(always)]
            fn write(self, header: &mut Header) {
                u64::write($to(self), header);
            }

            #[inline(always)]
            fn read(words: &mut impl Iterator<Item = u64>) -> Option<Self> {
                words.next().and_then($from)
            }
        }
    )*};
}

words! {
    usize: |value| value as u64, |word| Some(word as usize);
    bool: u64::from, |word| (word <= 1).then_some(word == 1);
    Access: |access| access as u64, Access::from_bits;
    Class: |class| class as u64, |word| Class::ALL.get(word as usize).copied();
    Option<Refusal>: |refusal: Option<Refusal>| refusal.map_or(0, |it| 1 + it as u64), |word| {
        use Refusal::{Alignment, Bounds, Key, Rights};
        [None, Some(Key), Some(Bounds), Some(Rights), Some(Alignment)].get(word as usize).copied()
    };
    Kind: |kind| kind as u64, |word| [Kind::Tagged, Kind::Sync, Kind::Active].get(word as usize).copied();
    Verdict: |verdict| verdict as u64, |word| {
        use Verdict::{Recalled, Rejected, Taken, TooLarge};
        [Taken, TooLarge, Rejected, Recalled].get(word as usize).copied()
    };
}
