//! The one difference between the two workers: what counts their handles and guards their state.

use std::cell::{RefCell, RefMut};
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::Arc;

use parking_lot::lock_api::{Mutex, MutexGuard};

use super::lock::Turnstile;
use super::{Engine, Owner};

/// Whether a worker and its handles can cross threads: [`Shared`] or [`Local`].
pub trait Mode: Parts {}

/// The mode of a [`Worker`](crate::Worker), whose handles are `Send + Sync`.
#[derive(Clone, Copy, Debug)]
pub enum Shared {}

/// The mode of a [`LocalWorker`](crate::LocalWorker), whose handles stay on one thread and take
/// no lock or atomic count.
#[derive(Clone, Copy, Debug)]
pub enum Local {}

/// Other crates cannot name it, which seals [`Mode`].
pub trait Parts: Sized + 'static {
    const LOCAL: bool;
    type Handle: Clone + Deref<Target = Owner<Self>> + From<Owner<Self>>;
    type Lock: From<Engine>;
    type Guard<'a>: DerefMut<Target = Engine>;

    fn lock(lock: &Self::Lock) -> Self::Guard<'_>;
}

impl Mode for Shared {}

impl Parts for Shared {
    const LOCAL: bool = false;
    type Handle = Arc<Owner<Self>>;
    type Lock = Mutex<Turnstile, Engine>;
    type Guard<'a> = MutexGuard<'a, Turnstile, Engine>;

    #[inline]
    fn lock(lock: &Self::Lock) -> Self::Guard<'_> {
        lock.lock()
    }
}

impl Mode for Local {}

impl Parts for Local {
    const LOCAL: bool = true;
    type Handle = Rc<Owner<Self>>;
    type Lock = RefCell<Engine>;
    type Guard<'a> = RefMut<'a, Engine>;

    #[inline]
    fn lock(lock: &Self::Lock) -> Self::Guard<'_> {
        lock.borrow_mut()
    }
}
