"""Assignment of advised replacements to machine visits and to weeks, under a limit on the jobs in a week."""

import dataclasses

import numpy as np

from cmapss_jax.maintenance.replay import TIME_TOLERANCE


@dataclasses.dataclass(frozen=True)
class Jobs:
    """Advised replacements. Costs are in preventive replacements, and arrays have a leading axis of `job_count`."""

    machine_indices: np.ndarray
    due_times: np.ndarray  # time from the present to the advised replacement
    cost_rates: np.ndarray  # cost of each unit of time by which the job is early
    delay_costs: np.ndarray  # expected excess cost of a failure during each week, shape [job_count, week_count]


def find_week_indices(times: np.ndarray, week_length: float) -> np.ndarray:
    """Returns the zero-based week of each of `times`. A week includes its end, and the first also its start."""
    return np.maximum(np.ceil(times / week_length - TIME_TOLERANCE).astype(int) - 1, 0)


def join_visits(jobs: Jobs, visit_cost: float, capacity: int | None) -> np.ndarray:
    """Returns for each job the index of the first job of its visit, shape [job_count].

    A job joins its machine's previous visit if the life that it gives up costs at most `visit_cost`, and the visit
    has fewer than `capacity` jobs.
    """
    first_job_indices = np.arange(len(jobs.due_times))
    first_job_index, job_count = -1, 0
    for index in np.lexsort([jobs.due_times, jobs.machine_indices]):
        is_same_machine = job_count > 0 and jobs.machine_indices[index] == jobs.machine_indices[first_job_index]
        advance_cost = jobs.cost_rates[index] * (jobs.due_times[index] - jobs.due_times[first_job_index])
        if not (is_same_machine and advance_cost <= visit_cost and job_count != capacity):
            first_job_index, job_count = index, 0
        first_job_indices[index], job_count = first_job_index, job_count + 1
    return first_job_indices


def assign_weeks(jobs: Jobs, first_job_indices: np.ndarray, week_length: float, capacities: np.ndarray) -> np.ndarray:
    """Returns each job's zero-based week, or `week_count` if no week has room for it, shape [job_count].

    Each week takes its due and overdue visits in decreasing order of the cost of delay per job, up to its entry in
    `capacities` [week_count]. Spare capacity goes to later visits, as far as they would otherwise be late.
    """
    visit_first_indices, visit_indices, sizes = np.unique(first_job_indices, return_inverse=True, return_counts=True)
    due_weeks, week_count = (
        find_week_indices(jobs.due_times[visit_first_indices], week_length),
        jobs.delay_costs.shape[1],
    )
    weeks = np.full(len(visit_first_indices), week_count)
    for week, capacity in enumerate(capacities):
        open_indices = np.flatnonzero(weeks == week_count)
        # The fewest jobs in this week that leave no later week over its capacity.
        due_totals = np.bincount(due_weeks[open_indices], sizes[open_indices], week_count).cumsum()[week:]
        required_count = (due_totals - np.r_[0, capacities[week + 1 :]].cumsum()).max()
        delay_costs = (np.bincount(visit_indices, jobs.delay_costs[:, week], len(sizes)) / sizes)[open_indices]
        job_count = 0
        for index in open_indices[np.lexsort([-delay_costs, np.maximum(due_weeks[open_indices], week)])]:
            if job_count >= min(required_count, capacity):
                break
            if job_count + sizes[index] <= capacity:
                weeks[index], job_count = week, job_count + sizes[index]
    return weeks[visit_indices]


def compute_backlogs(cumulative_counts: np.ndarray, cumulative_capacities: np.ndarray) -> np.ndarray:
    """Returns the jobs still waiting at the end of each week, by Lindley's recursion over the last axis."""
    excesses = cumulative_counts - cumulative_capacities
    return excesses - np.minimum.accumulate(excesses.clip(max=0), axis=-1)
