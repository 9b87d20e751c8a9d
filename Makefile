# `make run` builds Corelane and shows it working; `make test` runs every test. Both first install
# the missing system packages, which .ci/packages lists.

TARGET := $(or $(CARGO_TARGET_DIR),target)

.PHONY: run build compare test

run: build
	"$(TARGET)/release/corelane-bench" tour

# Corelane beside its peers, which it installs first. ARGS goes to `corelane-bench compare`.
compare: build fabric
	@bench/peers/install
	"$(TARGET)/release/corelane-bench" compare $(ARGS)

build:
	@.ci/setup rust
	@if .ci/setup rdma; then \
	    cargo build --release -p corelane-engine -p corelane-bench -p corelane-nic-model; \
	else \
	    echo "building without RDMA (--no-default-features); shm and tcp still work" >&2; \
	    cargo build --release --no-default-features; \
	fi

test:
	@.ci/setup rust rdma
	@.ci/setup test || echo "tests that need those packages will print \"skipped\" and why" >&2
	@.ci/guest || echo "tests on Soft-RoCE will print \"skipped\", unless this host has an RDMA device" >&2
	@.ci/nvrtc || echo "without NVRTC, the CUDA header is compiled for the host only" >&2
	@.ci/promtool || echo "without promtool, the format of the metrics is not checked" >&2
	@.ci/python || echo "without NumPy, the tests of the Python package will print \"skipped\"" >&2
	@.ci/nixl || echo "without NIXL's wheels, the tests of its plugin will print \"skipped\"" >&2
	cargo build --workspace --lib --bins --tests
	CORELANE_TEST_PREBUILT=1 cargo test --workspace --no-fail-fast

include bindings/targets.mk
include engine/packaging/targets.mk
include drivers/gpu/targets.mk
