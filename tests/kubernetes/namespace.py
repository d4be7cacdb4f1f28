"""A test's own namespace in the cluster."""

import json
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support import torchcrate

CLIENT = Path(__file__).with_name("client.py")


def eventually(check):
    deadline = time.monotonic() + 300
    while not (result := check()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.2)
    return result


@dataclass
class Namespace:
    context: str
    name: str
    folder: Path

    def command(self, *arguments):
        return ["kubectl", "--context", self.context, "--namespace", self.name, *map(str, arguments)]

    def kubectl(self, *arguments, stdin=""):
        result = subprocess.run(self.command(*arguments), input=stdin, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def objects(self):
        return sorted(self.kubectl("get", "deployments,services,hpa,pdb", "--output=name").split())

    def pods(self, name):
        return self.get("pods", f"--selector=app.kubernetes.io/name={name}")["items"]

    def torchcrate(self, verb, *arguments, status=0, **options):
        where = ["--kube-context", self.context, "--namespace", self.name]
        return torchcrate(verb, *where, *arguments, cwd=self.folder, status=status, **options)

    def start_client(self, image):
        """Requests come from a pod, as only there is a Service reachable on every cluster."""
        security = {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        container = {
            "name": "client",
            "image": image,
            "command": ["sleep", "inf"],
            "securityContext": security,
        }
        spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "client"}, "spec": spec}
        self.kubectl("create", "--filename=-", stdin=json.dumps(pod))
        self.kubectl("wait", "--for=condition=Ready", "--timeout=300s", "pod/client")

    @contextmanager
    def steady_requests(self, of, service, token=""):
        """Ask a Service in the namespace `of`. Yields a list that holds the outcomes afterwards."""
        spec = of.get("service", service)["spec"]
        address = f"{spec['clusterIP']}:{spec['ports'][0]['port']}"
        command = self.command(
            "exec", "-i", "client", "--", "python3", "-c", CLIENT.read_text(), address, token
        )
        outcomes = []
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
            assert client.stdout.readline() == "started\n"
            try:
                yield outcomes
            finally:
                client.stdin.close()
                outcomes += json.loads(client.stdout.read())

    def ask(self, of, service, token=""):
        """The first outcome that is an answer: routing may lag a pod that has just turned ready."""

        def answer():
            with self.steady_requests(of, service, token) as outcomes:
                pass
            return next((outcome for outcome in outcomes if isinstance(outcome["status"], int)), None)

        return eventually(answer)
