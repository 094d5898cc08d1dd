import argparse
import subprocess
import sys

parser = argparse.ArgumentParser()
parser.add_argument("--cuda_architectures", "-a", required=True)
parser.add_argument("--job_count", "-j")
for flag in ("--use_ccache", "--skip_building_wheel", "--configure_cmake", "--clean"):
    parser.add_argument(flag, action="store_true")
args = parser.parse_args()

if sys.prefix == sys.base_prefix:
    sys.exit("requirements would be installed into the image's Python, which is neither writable nor lasting")
with open("calls.log", "a") as log:
    print("build_wheel.py", args.cuda_architectures, *(["--clean"] if args.clean else []), file=log)
subprocess.run(["cmake", "-S", "cpp", "-B", "cpp/build", "-G", "Ninja"], check=True)
subprocess.run(["cmake", "--build", "cpp/build", "--parallel", args.job_count], check=True)
