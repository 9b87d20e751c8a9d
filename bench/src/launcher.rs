//! A process's rank in a job, from the variables that its launcher sets.

#![forbid(unsafe_code)]

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::Usage;

/// The rank's and the size's variables. An inner launcher comes before one that may have started
/// it: torchrun, Open MPI, MPICH, Slurm.
const VARIABLES: [[&str; 2]; 4] = [
    ["RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Place {
    pub rank: usize,
    pub ranks: usize,
}

/// `None` if no launcher started this process.
pub fn place(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Place>> {
    for names in VARIABLES {
        let [Some(rank), Some(ranks)] = names.map(&variable) else {
            continue;
        };
        match (rank.parse(), ranks.parse()) {
            (Ok(rank), Ok(ranks)) if rank < ranks && ranks >= 2 => {
                return Ok(Some(Place { rank, ranks }));
            }
            _ => bail!(Usage(format!(
                "{}={rank} and {}={ranks} do not name one of at least two ranks",
                names[0], names[1]
            ))),
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn under(variables: &str) -> Result<Option<(usize, usize)>> {
        let lookup = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|it| it.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        };
        Ok(place(lookup)?.map(|it| (it.rank, it.ranks)))
    }

    #[test]
    fn the_innermost_launcher_gives_the_rank() {
        let srun = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2";
        let mpirun = format!("{srun} OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8");
        assert_eq!(under(srun).unwrap(), Some((1, 2)));
        assert_eq!(under(&mpirun).unwrap(), Some((5, 8)));
        assert_eq!(
            under(&format!("{srun} RANK=9 WORLD_SIZE=16")).unwrap(),
            Some((9, 16))
        );
        assert_eq!(under("SLURM_PROCID=0 SLURM_NTASKS=4").unwrap(), None);
        assert!(under("RANK=2 WORLD_SIZE=2").is_err() && under("RANK=0 WORLD_SIZE=1").is_err());
    }
}
