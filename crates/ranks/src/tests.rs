use gantrain_host::Ending;
use gantrain_host::random::RngKey;

use super::*;

fn results<T: Send>(count: usize, work: impl Fn(Rc<Ranks>) -> T + Sync) -> Vec<T> {
    on_threads(count, work).into_iter().map(|result| result.ok().unwrap()).collect()
}

#[test]
fn a_sum_has_the_bits_of_a_serial_sum_in_rank_order_at_any_length() {
    let value = |rank, index| RngKey::new(1).at(rank).at(index).normal() as f32;
    for (count, len) in [(2, 1), (3, 2), (5, 70_001), (3, 200_000)] {
        let sums = results(count, |ranks| {
            let mut values = Vec::from_iter((0..len).map(|index| value(ranks.rank().index, index)));
            ranks.all_reduce(bytemuck::cast_slice_mut(&mut values), false).unwrap();
            values
        });
        let serial = |index| (1..count).fold(value(0, index), |sum, rank| sum + value(rank, index));
        assert_eq!(sums, vec![Vec::from_iter((0..len).map(serial)); count]);
    }
}

#[test]
fn short_and_long_values_are_gathered_in_one_vote() {
    let text = |rank: usize| "x".repeat(rank * 229 + rank / 2 * 5000);
    let gathered = results(3, |ranks| ranks.all_gather("", &text(ranks.rank().index)).unwrap());
    assert_eq!(gathered, vec![[0, 1, 2].map(text); 3]);
}

#[test]
fn a_failure_reaches_the_others_at_whichever_vote_they_are_and_all_go_on() {
    let sums = results(3, |ranks| {
        if ranks.rank().index != 1 {
            assert_eq!(ranks.all_reduce(&mut [0; 0], false), Err(DeviceError::Abandoned));
        }
        ranks.abandon().unwrap();
        ranks.all_gather("again", &ranks.rank().index).unwrap()
    });
    assert_eq!(sums, vec![[0, 1, 2]; 3]);
}

#[test]
fn the_gravest_cause_ends_every_rank_and_names_its_own() {
    let endings = results(3, |ranks| {
        let own = match ranks.rank().index {
            0 => Some((Ending::Stopped, String::new())),
            1 => ranks
                .barrier("")
                .and(ranks.barrier(""))
                .err()
                .map(|_| (Ending::Failed, String::new())),
            _ => Some((Ending::BadInput, "no data".to_owned())),
        };
        (ranks.conclude(own).unwrap().error(), ranks.barrier("afterwards"))
    });
    let error = DeviceError::RankEnded(Ending::BadInput, "rank 2 on localhost: no data".to_owned());
    assert_eq!(endings, vec![(error, Ok(())); 3]);
}

#[test]
fn ranks_at_different_collectives_say_so() {
    for error in results(2, |ranks| ranks.barrier(["a", "b"][ranks.rank().index]).unwrap_err()) {
        assert!(error.to_string().contains("different collectives"));
    }
}

#[test]
fn a_rank_that_never_comes_is_named() {
    let mut ended = on_threads(3, |ranks| {
        ranks.set_stall_limit(if ranks.rank().is_leader() { 1 } else { 0 }, Arc::default());
        (ranks.rank().index != 2).then(|| ranks.barrier(""))
    });
    let RankLost(message) = *ended.remove(0).unwrap_err().downcast().unwrap();
    assert!(message.starts_with("rank 2 on localhost did not answer rank 0 on localhost for 1 s"));
}

#[test]
fn the_innermost_launcher_counts_and_one_process_is_no_launch() {
    let read = |variables: &[(&str, &str)]| {
        let launch =
            Launch::read(&|name| Some(variables.iter().find(|own| own.0 == name)?.1.into()));
        launch.map(|launch| (launch.index, launch.count, launch.family))
    };
    let slurm = [("SLURM_STEP_NUM_TASKS", "2"), ("SLURM_PROCID", "1")];
    assert_eq!(read(&slurm), Some((1, 2, None)));
    let nested = [&slurm[..], &[("PMI_SIZE", "8"), ("PMI_RANK", "5")]].concat();
    assert_eq!(read(&nested), Some((5, 8, Some(MpiFamily::Mpich))));
    assert_eq!(read(&[("OMPI_COMM_WORLD_SIZE", "1"), ("OMPI_COMM_WORLD_RANK", "0")]), None);
    assert_eq!(read(&[("SLURM_NTASKS", "4"), ("SLURM_PROCID", "0")]), None);
}
