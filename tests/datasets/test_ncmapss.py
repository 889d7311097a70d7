import subprocess

import h5py
import numpy as np
from support import load_fleet, start_python, wait_for_process


def test_read_while_open_elsewhere(tmp_path):
    path, rng = tmp_path / "N-CMAPSS_DS01.h5", np.random.default_rng(0)
    ids = np.array([(unit, cycle) for unit in (1, 2) for cycle in range(1, 31) for _ in range(20)], float)
    with h5py.File(path, "w") as file:
        file.update(A_dev=ids, A_var=["unit", "cycle"], Y_dev=30 - ids[:, 1:])
        file.update(W_dev=rng.random((len(ids), 1)), W_var=["alt"])
        file.update(X_s_dev=rng.random((len(ids), 1)), X_s_var=["T48"])
    script = "import h5py, sys; file = h5py.File(sys.argv[1], 'r+'); print('locked', flush=True); sys.stdin.read()"
    writer = start_python("-c", script, path, stdin=subprocess.PIPE)
    try:
        assert writer.stdout.readline() == "locked\n"
        assert load_fleet(path).lengths.tolist() == [30, 30]
    finally:
        wait_for_process(writer)
    with h5py.File(path, "r"):
        assert load_fleet(path).lengths.tolist() == [30, 30]
