"""OR-Tools' CP-SAT on one thread, for tours and job shops. It reads a request as JSON, and prints the answer as JSON.

It also hands out the published job shops that job-shop-lib holds, with their known optima.
"""

import collections
import importlib.metadata
import itertools
import json
import math
import sys
import time
from typing import Any

from ortools.sat.python import cp_model

UNITS = 100_000
"""The solver takes whole numbers, so a distance of 1 is this many."""


def published(names: list[str]) -> list[dict[str, Any]]:
    path = importlib.metadata.distribution("job-shop-lib").locate_file("job_shop_lib/benchmarking")
    shops = json.loads((path / "benchmark_instances.json").read_bytes())
    return [
        {"times": shop["duration_matrix"], "machines": shop["machines_matrix"], "optimum": shop["metadata"]["optimum"]}
        for shop in map(shops.get, names)
    ]


def add_tour(model: cp_model.CpModel, cities: list[list[float]]) -> float:
    roads = [(*pair, model.new_bool_var("")) for pair in itertools.permutations(range(len(cities)), 2)]
    model.add_circuit(roads)
    model.minimize(sum(round(UNITS * math.dist(cities[one], cities[other])) * taken for one, other, taken in roads))
    return UNITS


def add_shop(model: cp_model.CpModel, times: list[list[int]], machines: list[list[int]]) -> float:
    longest, queues = sum(map(sum, times)), collections.defaultdict(list)
    makespan = model.new_int_var(0, longest, "")
    for job in map(zip, times, machines):
        free = 0
        for length, machine in job:
            start = model.new_int_var(0, longest, "")
            model.add(start >= free)
            queues[machine].append(model.new_fixed_size_interval_var(start, length, ""))
            free = start + length
        model.add(makespan >= free)
    for queue in queues.values():
        model.add_no_overlap(queue)
    model.minimize(makespan)
    return 1


def solved(instance: dict[str, Any], seconds: float) -> dict[str, Any]:
    started, model, solver = time.perf_counter(), cp_model.CpModel(), cp_model.CpSolver()
    unit = (add_tour if "cities" in instance else add_shop)(model, **instance)
    solver.parameters.max_time_in_seconds, solver.parameters.num_workers = seconds, 1
    is_proven = solver.solve(model) == cp_model.OPTIMAL
    return {"cost": solver.objective_value / unit, "seconds": time.perf_counter() - started, "is_proven": is_proven}


if __name__ == "__main__":
    request = json.load(sys.stdin)
    print(json.dumps(published(request["names"]) if "names" in request else solved(**request)))
