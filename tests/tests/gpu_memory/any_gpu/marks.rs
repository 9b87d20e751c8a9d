//! Marks in streams, and the calls that must not wait for a running kernel.

use std::sync::{Arc, mpsc};
use std::task::{Poll, Wake, Waker};
use std::thread;

use corelane::Stream;
use corelane::abi::device::await_stream;
use corelane::abi::fault::Fault;
use corelane_tests::waiting::PATIENCE;

use super::{anywhere, streams};
use crate::application::{self, LEGACY, PER_THREAD, Running, Tensor};
use crate::copies::slice;

struct Tell(mpsc::Sender<()>);

impl Wake for Tell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

#[test]
fn a_mark_wakes_its_waiter_when_the_work_before_it_has_ended() {
    anywhere(|| {
        let tensor = Tensor::new(&[0; 64]);
        let memory = slice(&tensor, 0);
        for (byte, (handle, stream)) in (1..).zip(streams()) {
            let (sender, woken) = mpsc::channel();
            let waker = Waker::from(Arc::new(Tell(sender)));
            assert!(memory.mark(stream, &waker).unwrap().is_none(), "it is idle");
            let running = Running::on(handle);
            tensor.fill(handle, byte);
            assert!(memory.mark(Stream::Unordered, &waker).unwrap().is_none());
            drop(memory.mark(stream, Waker::noop()));
            let mark = memory.mark(stream, &waker).unwrap().unwrap();
            assert_eq!([mark.poll(), mark.poll()], [Poll::Pending; 2]);
            running.release();
            woken.recv_timeout(PATIENCE).unwrap();
            let elsewhere = thread::scope(|scope| scope.spawn(|| mark.poll()).join());
            assert_eq!(elsewhere.unwrap(), Poll::Ready(Ok(())));
            assert_eq!(tensor.bytes(), [byte; 64], "{stream:?}");
            running.finish();
        }
    });
}

#[test]
fn a_stream_may_be_another_contexts() {
    anywhere(|| {
        let tensor = Tensor::new(&[0; 64]);
        let memory = slice(&tensor, 0);
        application::create_context(0);
        let (other, stream) = (Tensor::new(&vec![0; 16 << 20]), application::new_stream());
        other.fill(stream, 7);
        let waited = await_stream(&*memory, Stream::Cuda(stream), PATIENCE);
        assert_eq!(waited, Poll::Ready(Ok(())));
        assert_eq!(other.bytes().last(), Some(&7));
    });
}

#[test]
fn a_stream_under_capture_is_refused_and_its_graph_is_unharmed() {
    anywhere(|| {
        let (tensor, own) = (Tensor::new(&[0; 64]), application::new_stream());
        let memory = slice(&tensor, 0);
        let mark = |stream| memory.mark(stream, Waker::noop()).map(|it| it.is_some());
        let marks = || [mark(Stream::Cuda(own)), mark(Stream::Default)];
        let refused = Err(Fault::Unsupported);
        assert_eq!(application::capture(own, marks), [refused, Ok(false)]);
        assert_eq!(
            application::capture(PER_THREAD, marks),
            [Ok(false), refused]
        );
    });
}

#[test]
fn another_threads_capture_only_delays_a_mark_in_the_legacy_stream() {
    anywhere(|| {
        let tensor = Tensor::new(&[0; 64]);
        let memory = slice(&tensor, 0);
        tensor.fill(LEGACY, 1);
        let mark = application::capture(PER_THREAD, || {
            let mark = || memory.mark(Stream::Default, Waker::noop());
            let mark = thread::scope(|scope| scope.spawn(mark).join().unwrap());
            mark.unwrap()
                .inspect(|it| assert!(it.poll().is_pending()))
                .unwrap()
        });
        corelane_tests::waiting::eventually("the mark", || mark.poll().is_ready().then_some(()));
        assert_eq!(tensor.bytes(), [1; 64]);
    });
}

#[test]
fn only_a_contexts_first_range_may_wait_for_running_kernels() {
    anywhere(|| {
        let tensor = Tensor::new(&[0; 64]);
        drop(slice(&tensor, 0));
        let own = application::new_stream();
        let running = Running::on(own);
        drop(slice(&tensor, 0));
        let mark = slice(&tensor, 0).mark(Stream::Cuda(own), Waker::noop());
        assert!(mark.unwrap().is_some(), "the kernel is still running");
        running.finish();
    });
}
