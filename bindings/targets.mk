# The bindings' targets, for the Makefile at the top. They need release builds or large downloads,
# so `make test` runs none of them.

PREFIX ?= /usr/local
TOOLS := $(TARGET)/python-tools/bin
MODEL_ENV := $(TARGET)/python-model
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# A Python with PyTorch and transformers. By default one is made in the target folder.
MODEL_PYTHON ?= $(MODEL_ENV)/bin/python

.PHONY: c-library install-c fabric test-fabric wheel test-wheel bench-python split-example model-example nixl test-nixl bench-nixl vllm-example

c-library:
	@.ci/setup rust rdma
	cargo build --release -p corelane-c

install-c: c-library
	bindings/c/install "$(PREFIX)" "$(TARGET)/release"

fabric:
	@.ci/setup rust rdma
	cargo build --release -p corelane-fabric
	bindings/fabric/install "$(TARGET)/fabric"

# fabtests and mpi4py's tests, which it downloads. ARGS goes to bindings/fabric/suites/run.py.
test-fabric: fabric build
	bindings/fabric/suites/install
	python3 bindings/fabric/suites/run.py $(ARGS)

wheel:
	@.ci/setup rust rdma
	rm -rf "$(TARGET)/wheels" "$(TARGET)/wheel-unpacked"
	bindings/python/build-wheel "$(TARGET)/wheels"
	"$(TOOLS)/python" -m zipfile --extract "$(TARGET)"/wheels/*.whl "$(TARGET)/wheel-unpacked"

# The second installs the last commit, not the working tree.
test-wheel: wheel
	bindings/python/try-install "$(abspath $(TARGET))"/wheels/*.whl
	CARGO_TARGET_DIR="$(abspath $(TARGET))" bindings/python/try-install "git+file://$(CURDIR)@$$(git rev-parse HEAD)#subdirectory=bindings/python"

bench-python: wheel build
	PYTHONPATH="$(TARGET)/wheel-unpacked" "$(TOOLS)/python" bindings/python/examples/pages_speed.py "$(TARGET)/release/corelane-bench"

$(MODEL_ENV)/bin/python:
	@.ci/setup python
	python3 -m venv "$(MODEL_ENV)"
	"$(MODEL_ENV)/bin/pip" install --quiet numpy torch 'transformers>=5.27' || { rm -r "$(MODEL_ENV)"; false; }

split-example: wheel $(filter $(MODEL_ENV)/%,$(MODEL_PYTHON))
	PYTHONPATH="$(TARGET)/wheel-unpacked" "$(MODEL_PYTHON)" bindings/python/examples/split_inference.py compare --model "$(MODEL)"

model-example: wheel $(filter $(MODEL_ENV)/%,$(MODEL_PYTHON))
	PYTHONPATH="$(TARGET)/wheel-unpacked" "$(MODEL_PYTHON)" bindings/python/examples/model_update.py

nixl: c-library
	bindings/nixl/build "$(TARGET)/release/libcorelane_c.a" "$(TARGET)/nixl"

# On every version of NIXL that the plugin accepts; `make test` takes the oldest and the newest.
test-nixl:
	@.ci/nixl $$(cat bindings/nixl/versions)
	cargo test -p corelane-tests --test bindings nixl::

bench-nixl: export PYTHONPATH = $(TARGET)/nixl-wheels/1.4.0
bench-nixl: nixl
	@.ci/nixl 1.4.0
	"$(TOOLS)/python" bindings/nixl/examples/read_speed.py UCX
	NIXL_PLUGIN_DIR="$(TARGET)/nixl" "$(TOOLS)/python" bindings/nixl/examples/read_speed.py CORELANE

# Installs nothing into that Python. VLLM_ARGS goes to both servers.
vllm-example: nixl
	@test -n "$(VLLM_PYTHON)" || { echo "set VLLM_PYTHON to a Python that has vLLM and NIXL" >&2; false; }
	NIXL_PLUGIN_DIR="$(abspath $(TARGET))/nixl" "$(VLLM_PYTHON)" bindings/nixl/examples/vllm_split.py "$(MODEL)" $(VLLM_ARGS)
