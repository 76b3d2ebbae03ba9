//! Replays the corpus, and seeded variations of it. These need neither libFuzzer nor a sanitizer.

use std::fs;
use std::path::Path;
use std::sync::Mutex;

use fastrand::Rng;

macro_rules! targets {
    ($($(#[$doc:meta])* $name:ident: $variations:literal,)*) => {$(
        $(#[$doc])*
        #[test]
        fn $name() {
            replay(stringify!($name), ucp_fuzz::$name, $variations);
        }
    )*};
}

targets! {
    machine: 300,
    peer: 300,
    /// P8.4, C3.
    handshake: 300,
    frames: 1000,
    /// C7.
    keys: 20_000,
    /// P8.3.
    rings: 200,
}

fn replay(name: &str, target: fn(&[u8]), variations: u64) {
    // `rings` writes to the only lane in the process.
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(name);
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
    paths.sort();
    let mut corpus = Vec::new();
    for path in paths {
        println!("{}", path.display());
        corpus.push(fs::read(path).unwrap());
        target(corpus.last().unwrap());
    }
    for seed in 0..variations {
        let random = &mut Rng::with_seed(seed);
        let [mut input, other] = [(); 2].map(|()| random.choice(&corpus).unwrap().clone());
        if random.bool() {
            input.truncate(random.usize(..=input.len()));
            input.extend(&other[random.usize(..=other.len())..]);
        }
        for _ in 0..random.usize(..4) {
            random.choice(&mut input).into_iter().for_each(|byte| *byte = random.u8(..));
        }
        println!("variation {seed}");
        target(&input);
    }
}
