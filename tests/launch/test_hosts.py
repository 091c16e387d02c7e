"""Jobs on several hosts: as launchers that meet on loopback, and as network namespaces joined by a veth pair."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jobs import flags, read_steps, train
from tests.support.models import token_rows, write_rows

ADDRESSES = ("10.211.0.1", "10.211.0.2")


@pytest.fixture
def start_both(start):
    def start_both(path, *options, ranked=True):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        common = (
            "launch",
            "--num_machines",
            2,
            "--main_process_ip",
            "127.0.0.1",
            "--main_process_port",
            port,
            *options,
        )
        return [start(*common, *(["--machine_rank", host] if ranked else []), path) for host in range(2)]

    return start_both


class Network:
    def __init__(self):
        self.names = [f"truestep-{os.getpid()}-{host}" for host in range(2)]
        self.launchers = []

    def ip(self, host, command):
        subprocess.run(["ip", "-n", self.names[host], *command.split()], check=True, capture_output=True)

    def build(self):
        for name in self.names:
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
        self.ip(0, f"link add link0 type veth peer name link1 netns {self.names[1]}")
        for host, address in enumerate(ADDRESSES):
            for command in (f"addr add {address}/24 dev link{host}", f"link set link{host} up", "link set lo up"):
                self.ip(host, command)

    def launch(self, *argv):
        for host, name in enumerate(self.names):
            options = f"--num_machines 2 --num_processes 2 --machine_rank {host} --main_process_ip {ADDRESSES[0]}"
            command = ["ip", "netns", "exec", name, sys.executable, "-m", "truestep", "launch", *options.split()]
            self.launchers.append(subprocess.Popen([*command, *map(str, argv)], stderr=subprocess.PIPE, text=True))
        return self.launchers

    def remove(self):
        for launcher in self.launchers:
            launcher.kill()
            launcher.communicate()
        for name in self.names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.fixture
def network():
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    network = Network()
    try:
        try:
            network.build()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
        yield network
    finally:
        network.remove()


def test_a_failure_on_one_host_restarts_both_and_both_show_it(start_both, script):
    path = script("""
        if rank == 3 and attempt < 2:
            raise RestartNeeded("Out of memory.") if attempt else OSError("the cause")
        time.sleep(600 if attempt < 2 else 0)
    """)
    for host in start_both(path, "--num_processes", 4, "--max_restarts", 1):
        assert host.finish().code == 0
        assert "Error on rank 3" in host.stderr and "Out of memory." in host.stderr
    host.assert_nothing_is_left()


def test_a_signal_to_one_launcher_stops_all_hosts_which_met_through_c10d(start_both, script):
    path = script("wait_for(lambda: asked); raise Interrupted('Stopped at step 7.', asked[0])")
    hosts = start_both(path, "--num_processes", 2, "--rdzv_backend", "c10d", ranked=False)
    hosts[0].rank_pids()
    os.kill(hosts[1].pid, signal.SIGTERM)
    for host in hosts:
        assert host.finish().code == 143
        assert host.stderr.count("Stopped at step 7.") == 1


def test_two_hosts_train_what_one_does(network, tiny_model):
    settings = {
        "model_name_or_path": tiny_model("llama"),
        "train_file": write_rows(Path("rows.jsonl").absolute(), token_rows(12)),
        "global_batch_size": 5,
        "max_steps": 4,
        "learning_rate": 0.1,
        "optim": "sgd",
        "zero_stage": 2,
        "compile": "off",
        "report_to": "none",
        "mixed_precision": "no",
    }
    for launcher in network.launch("-m", "truestep", "train", *flags(**settings, output_dir="two")):
        _, stderr = launcher.communicate(timeout=240)
        assert (launcher.returncode, stderr) == (0, "")
    train(2, **settings, output_dir=Path("one").absolute())
    assert len(read_steps(Path("two"))) == 4
    assert Path("two/model.safetensors").read_bytes() == Path("one/model.safetensors").read_bytes()


def test_a_cut_link_ends_both_hosts_with_a_clear_error(network, script):
    path = script("""
        os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # the namespaces have no DNS, which torch remarks on
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        print("joined", file=sys.stderr)
        while True:
            dist.all_reduce(torch.ones(1))
            time.sleep(0.05)
    """)
    launchers = network.launch("--rdzv_conf", "heartbeat_timeout=3", path)
    assert [launcher.stderr.readline() for launcher in launchers] == ["joined\n"] * 2
    network.ip(1, "link set link1 down")
    for launcher, other in zip(launchers, (1, 0), strict=True):
        _, stderr = launcher.communicate(timeout=30)
        assert launcher.returncode == 1
        assert stderr.startswith(f"Error: Lost contact with host {other} ({ADDRESSES[other]})")
        assert stderr.count("\n") == 1
    assert not any(Path("/proc", path.read_text()).exists() for path in Path().glob("pid-*"))
