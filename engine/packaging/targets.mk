# Installing and packing, for the Makefile at the top. The checks take several whole builds, so
# `make test` does not run them.

PREFIX ?= /usr/local

.PHONY: install deb test-packages check-aarch64

# Under sudo nothing is built, because root has no toolchain and would own the results.
install: $(if $(SUDO_USER),,build c-library fabric)
	engine/packaging/install "$(PREFIX)"

deb: build c-library fabric
	@.ci/setup debian
	@engine/packaging/debian/build

test-packages: build c-library fabric
	@.ci/setup debian systemd fabric
	engine/packaging/check

# rdma-sys reads the host's verbs headers, which are the same on every architecture.
check-aarch64:
	@.ci/setup rust rdma aarch64
	@test -d "$$(rustc --print target-libdir --target aarch64-unknown-linux-gnu)" || rustup target add aarch64-unknown-linux-gnu
	PKG_CONFIG_ALLOW_CROSS=1 BINDGEN_EXTRA_CLANG_ARGS_aarch64_unknown_linux_gnu=-I/usr/aarch64-linux-gnu/include \
	    cargo check --locked --workspace --all-targets --target aarch64-unknown-linux-gnu
