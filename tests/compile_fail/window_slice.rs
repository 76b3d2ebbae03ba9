//! P1.3: a window's slice or word cannot outlive the window, nor a slice overlap a write.

use std::sync::atomic::Ordering;

use ucp::Window;

fn outlive_a_revoke(mut window: Window) -> u8 {
    let slice = window.as_slice().unwrap();
    window.revoke().detach();
    slice[0]
}

fn overlap_a_write(mut window: Window) -> u8 {
    let slice = window.as_slice().unwrap();
    window.write(0, &[1]).unwrap();
    slice[0]
}

fn overlap_a_range(mut window: Window) -> u8 {
    let slice = window.as_slice().unwrap();
    let _range = window.range(0, 1);
    slice[0]
}

fn keep_a_word(window: Window) -> u64 {
    let word = window.atomic_u64(0).unwrap();
    drop(window);
    word.load(Ordering::Relaxed)
}

fn main() {}
