//! `rc_verbs` on a stack that nobody here wrote: Soft-RoCE, or this host's NIC.

use corelane_config::Transport::RcVerbs;
use corelane_drivers::rdma::Verbs;
use corelane_tests::soft_roce;

use crate::{links, queues};

#[test]
fn queues_wires_and_rails_work() {
    soft_roce::on_real_stack(|on| {
        let checks = [
            queues::sends_and_writes_carry_their_bytes::<Verbs, Verbs>,
            queues::reads_and_atomics_fetch_the_right_values::<Verbs, Verbs>,
            queues::a_failed_request_is_typed_and_flushes_the_rest::<Verbs, Verbs>,
            queues::an_armed_queue_wakes_once_for_each_arming::<Verbs, Verbs>,
        ];
        checks.iter().for_each(|check| check(on, None));
        links::wires_carry_streams(on, [RcVerbs; 2], 400_000);
        links::a_rail_runs_full_queues(on, [RcVerbs; 2]);
    });
}

#[test]
fn wires_survive_packet_loss_and_report_a_silent_link() {
    soft_roce::in_guest(|[_, far, _, _]| {
        let on = ["rxe0", "rxe1"];
        // ARP has too few tries to be sure of crossing a lossy link.
        links::path_on(on, [RcVerbs; 2]);
        far.set_loss(0.02);
        while far.lost() < 10 {
            links::wires_carry_streams(on, [RcVerbs; 2], 100_000);
        }
        far.set_loss(0.0);
        links::a_dead_link_is_reported(on, [RcVerbs; 2], || far.set_loss(1.0));
    });
}

#[test]
fn connecting_outlasts_a_lost_arp_request_and_names_a_port_that_never_answers() {
    soft_roce::in_guest(|[near, _, _, silent]| {
        near.lose_first_lookups();
        links::wires_carry_streams(["rxe0", "rxe1"], [RcVerbs; 2], 1000);

        silent.set_loss(1.0);
        let error = links::try_path_on(["rxe2", "rxe3"], [RcVerbs; 2]).err();
        assert_eq!(
            error.unwrap().to_string(),
            "rxe2 cannot find the way to 10.1.0.2: nothing answers ARP or neighbour discovery; \
             check the cable, the VLAN and the route"
        );
    });
}
