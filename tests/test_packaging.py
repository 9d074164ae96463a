import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_made_from_the_sdist_runs_the_main_job_outside_the_checkout(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    [wheel], [site] = tmp_path.glob("dist/*.whl"), tmp_path.glob("env/lib/*/site-packages")
    run(
        sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", "--no-index", wheel
    )
    # The dependencies come from here. A folder named this way has its own .pth files ignored.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(ROOT / "examples/worked_example.yaml", tmp_path)

    homes = run(
        "env/bin/python", "-c", "import ffncc, ffncc_backends as b; print(ffncc.__file__, *b.__path__)"
    )
    assert all(home.startswith(str(site)) for home in homes.split())
    assert run("env/bin/ffncc", "run", "worked_example.yaml", "--input", "2,1,3") == "[13, 18, 17]\n"
    run("env/bin/ffncc", "export", "worked_example.yaml", "--format", "c", "-o", "c")
    run("env/bin/ffncc", "explain", "worked_example.yaml", "-o", "report.html")
