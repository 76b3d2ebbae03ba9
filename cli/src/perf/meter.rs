//! The clock, and the figures that come of it.
//!
//! Reading the clock costs as much as a small message, so iterations are timed in batches whose
//! size follows the rate. A slow iteration is a batch by itself.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;

use super::settings::{Settings, Test};

pub struct Meter<'a> {
    observer: &'a mut dyn Observer,
    stage: Stage,
    legs: f64,
    bytes_per_leg: f64,
    /// Picoseconds per iteration. Each iteration counts with the mean of its batch.
    times: Histogram<u64>,
    batch: u64,
    /// The iterations of all the rounds that have started.
    planned: u64,
    total: Tally,
    interval: Tally,
    /// Up to when the time has been counted.
    mark: Instant,
    next_tick: Instant,
    next_report: Instant,
}

/// Follows a run as it goes.
pub trait Observer {
    fn connected(&mut self) -> Result<()>;

    /// Called several times a second.
    fn tick(&mut self, stage: Stage, done: u64, planned: u64);

    /// Called as each report interval ends, apart from the last.
    fn interval(&mut self, figures: &Figures) -> Result<()>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    WarmUp,
    Run,
}

pub struct Figures {
    pub iterations: u64,
    pub median_micros: f64,
    pub last_interval: Rates,
    pub overall: Rates,
}

pub struct Rates {
    pub micros: f64,
    pub mebibytes_per_second: f64,
    pub messages_per_second: f64,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    iterations: u64,
    time: Duration,
}

impl<'a> Meter<'a> {
    pub fn new(settings: &Settings, stage: Stage, observer: &'a mut dyn Observer) -> Self {
        let now = Instant::now();
        Self {
            observer,
            stage,
            legs: settings.test.legs(),
            // An abort moves nothing, so it has no bandwidth.
            bytes_per_leg: if settings.test == Test::GetAbort {
                0.0
            } else {
                settings.bytes() as f64
            },
            times: Histogram::new_with_max(MAX_PICOS, DIGITS).expect("the bounds are valid"),
            batch: 1,
            planned: 0,
            total: Tally::default(),
            interval: Tally::default(),
            mark: now,
            next_tick: now + TICK,
            next_report: now + REPORT_INTERVAL,
        }
    }

    /// Starts the clock for a round of `count` iterations.
    pub fn start(&mut self, count: u64) {
        self.planned += count;
        self.mark = Instant::now();
    }

    /// Has `run` do the iterations of `round`, a batch at a time.
    pub fn time(
        &mut self,
        mut round: Range<u64>,
        mut run: impl FnMut(Range<u64>) -> Result<()>,
    ) -> Result<()> {
        while !round.is_empty() {
            let count = self.batch.min(round.end - round.start);
            run(round.start..round.start + count)?;
            round.start += count;
            let time = self.lap();
            if time < BATCH_TIME / 2 && count == self.batch {
                self.batch = (count * 2).min(MAX_BATCH);
            } else if time > BATCH_TIME * 2 {
                self.batch = count.div_ceil(2);
            }
            self.count(count, time)?;
        }
        Ok(())
    }

    /// Counts the time since the last batch: what it took for the data to arrive.
    pub fn arrived(&mut self) {
        let time = self.lap();
        self.add(0, time);
    }

    /// Counts one iteration, of which only a part was timed.
    pub fn record(&mut self, time: Duration) -> Result<()> {
        self.lap();
        self.count(1, time)
    }

    pub fn figures(&self) -> Figures {
        Figures {
            iterations: self.total.iterations,
            median_micros: self.times.value_at_quantile(0.5) as f64 / 1e6 / self.legs,
            last_interval: self.rates(self.interval),
            overall: self.rates(self.total),
        }
    }

    fn lap(&mut self) -> Duration {
        let start = std::mem::replace(&mut self.mark, Instant::now());
        self.mark - start
    }

    fn count(&mut self, iterations: u64, time: Duration) -> Result<()> {
        let picos = time.as_secs_f64() * 1e12 / iterations as f64;
        self.times.saturating_record_n(picos as u64, iterations);
        self.add(iterations, time);
        if self.mark >= self.next_tick { self.tick() } else { Ok(()) }
    }

    fn add(&mut self, iterations: u64, time: Duration) {
        for tally in [&mut self.total, &mut self.interval] {
            tally.iterations += iterations;
            tally.time += time;
        }
    }

    #[cold]
    fn tick(&mut self) -> Result<()> {
        self.next_tick = self.mark + TICK;
        // The final figures need an interval that is not empty.
        let more_to_come = self.total.iterations < self.planned;
        if self.stage == Stage::Run && self.mark >= self.next_report && more_to_come {
            self.next_report = self.mark + REPORT_INTERVAL;
            let figures = self.figures();
            self.observer.interval(&figures)?;
            self.interval = Tally::default();
        }
        self.observer.tick(self.stage, self.total.iterations, self.planned);
        Ok(())
    }

    fn rates(&self, tally: Tally) -> Rates {
        let seconds = tally.time.max(Duration::from_nanos(1)).as_secs_f64();
        let messages_per_second = tally.iterations as f64 * self.legs / seconds;
        Rates {
            micros: 1e6 / messages_per_second,
            mebibytes_per_second: messages_per_second * self.bytes_per_leg / f64::from(1 << 20),
            messages_per_second,
        }
    }
}

impl Figures {
    /// Of threads that ran side by side: their times are averaged, and their rates added up.
    pub fn of_all(threads: &[Self]) -> Self {
        let sum = |figure: &dyn Fn(&Self) -> f64| threads.iter().map(figure).sum::<f64>();
        let rates = |rates: fn(&Self) -> &Rates| Rates {
            micros: sum(&|it| rates(it).micros) / threads.len() as f64,
            mebibytes_per_second: sum(&|it| rates(it).mebibytes_per_second),
            messages_per_second: sum(&|it| rates(it).messages_per_second),
        };
        Self {
            iterations: threads[0].iterations,
            median_micros: sum(&|it| it.median_micros) / threads.len() as f64,
            last_interval: rates(|it| &it.last_interval),
            overall: rates(|it| &it.overall),
        }
    }
}

/// Timing a batch this long takes well under a hundredth of it.
const BATCH_TIME: Duration = Duration::from_micros(20);
const MAX_BATCH: u64 = 1 << 16;
const TICK: Duration = Duration::from_millis(100);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// An hour. A longer iteration counts as that in the median.
const MAX_PICOS: u64 = 3600 * 1_000_000_000_000;
const DIGITS: u8 = 3;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perf::settings::{Content, Threading, Waiting};

    #[derive(Default)]
    struct Intervals(Vec<u64>);

    impl Observer for Intervals {
        fn connected(&mut self) -> Result<()> {
            Ok(())
        }

        fn tick(&mut self, _: Stage, _: u64, _: u64) {}

        fn interval(&mut self, figures: &Figures) -> Result<()> {
            self.0.push(figures.iterations);
            Ok(())
        }
    }

    fn meter(test: Test, observer: &mut Intervals) -> Meter<'_> {
        let settings = Settings {
            test,
            size: 1 << 20,
            header: 0,
            blocks: 1,
            pool: 0,
            outstanding: 1,
            threads: 1,
            threading: Threading::Single,
            waiting: Waiting::Poll,
            content: Content::Unchanged,
            counters: false,
        };
        Meter::new(&settings, Stage::Run, observer)
    }

    fn assert_near(actual: f64, expected: f64) {
        assert!((actual / expected - 1.0).abs() < 0.002, "{actual} is not {expected}");
    }

    #[test]
    fn a_ping_pong_reports_half_a_round_trip() {
        let mut observer = Intervals::default();
        let mut meter = meter(Test::TagLat, &mut observer);
        meter.start(3);
        for micros in [20, 260, 20] {
            meter.record(Duration::from_micros(micros)).unwrap();
        }
        let figures = meter.figures();
        assert_near(figures.median_micros, 10.0);
        assert_near(figures.overall.micros, 50.0);
        assert_near(figures.overall.messages_per_second, 20_000.0);
        assert_near(figures.overall.mebibytes_per_second, 20_000.0);
    }

    #[test]
    fn the_average_covers_the_last_interval_which_is_never_empty() {
        let mut observer = Intervals::default();
        let mut meter = meter(Test::TagBw, &mut observer);
        meter.start(2);
        for micros in [10, 30] {
            (meter.next_tick, meter.next_report) = (meter.mark, meter.mark);
            meter.record(Duration::from_micros(micros)).unwrap();
        }
        assert_near(meter.figures().last_interval.micros, 30.0);
        assert_near(meter.figures().overall.micros, 20.0);
        assert_eq!(observer.0, [1]);
    }

    #[test]
    fn threads_average_their_times_and_add_up_their_rates() {
        let figures = Figures::of_all(&[10, 40].map(|micros| {
            let mut observer = Intervals::default();
            let mut meter = meter(Test::TagBw, &mut observer);
            meter.record(Duration::from_micros(micros)).unwrap();
            meter.figures()
        }));
        assert_eq!(figures.iterations, 1);
        assert_near(figures.median_micros, 25.0);
        assert_near(figures.overall.micros, 25.0);
        assert_near(figures.overall.messages_per_second, 125_000.0);
        assert_near(figures.last_interval.mebibytes_per_second, 125_000.0);
    }

    #[test]
    fn batches_cover_each_iteration_once() {
        let mut observer = Intervals::default();
        let mut meter = meter(Test::TagBw, &mut observer);
        let mut next = 7;
        let run = |batch: Range<u64>| {
            assert_eq!(std::mem::replace(&mut next, batch.end), batch.start);
            Ok(())
        };
        meter.time(7..100_007, run).unwrap();
        assert_eq!((next, meter.figures().iterations), (100_007, 100_000));
    }
}
