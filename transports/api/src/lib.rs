//! All that a transport for ucp-rs needs: the traits to implement, and the memory handle.
//!
//! A transport moves frames over [`Lane`]s and knows nothing of what they mean. A [`Network`]
//! opens the first lane of every endpoint, by socket address. A [`Transport`] opens a better one
//! by exchanging a few bytes over the first. A lane may come with [`Rail`]s, for RDMA.

cfg_select! {
    all(target_os = "linux", target_pointer_width = "64") => {
        mod copy;
        mod driver;
        mod epoll;
        mod fork;
        mod frame;
        mod lane;
        mod memory;
        mod obstacle;
        mod rail;
        mod span;
        pub mod staging;
        pub mod sync;
        mod update;

        pub use driver::{
            Acceptor, Counter, Driver, Network, Opening, Socket, Token, Transport, Turn, Wake,
        };
        pub use epoll::{Epoll, has_hung_up, is_readable};
        pub use fork::Process;
        pub use frame::{Header, Incoming, malformed};
        pub use lane::{Denied, Direct, Grant, Lane, Sent, Ticket, Traits};
        pub use memory::{
            Area, Arena, Device, Keys, Mapping, Memory, MemoryKind, Pool, Reach, Registrar, Registration,
            Registrations, Rights,
        };
        pub use obstacle::{Obstacle, check_descriptors};
        pub use rail::{Card, Fate, Load, MAX_RAILS, Piece, Rail, RailTraits, Report};
        pub use span::{Span, SpanMut};
        pub use update::{Operator, Update};
    }
    _ => {
        compile_error!("ucp-rs runs only on 64-bit Linux");
    }
}
