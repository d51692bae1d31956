# `cargo xtask dist` defines qedr_version, and qedr_tree: the files, already built.

# The same package whichever distribution builds it, in a form that RHEL 8's rpm reads.
%global _binary_payload w6.xzdio
%global _binary_filedigest_algorithm 8
%global _build_id_links none
%global __os_install_post %{nil}
%global debug_package %{nil}

Name: qedr-rs
Version: %{qedr_version}
Release: 1
Summary: libibverbs provider in Rust for QLogic/Marvell FastLinQ NICs
License: MIT OR Apache-2.0
Prefix: /usr
AutoProv: no
# It has the stock provider too.
Requires: libibverbs >= 34
Requires(preun): libibverbs
Recommends: libibverbs-utils

%description
A replacement for rdma-core's qedr provider, with an emulator of the NIC and a
command to try, test and enable it. Installing this package enables nothing.

%install
mkdir -p "%{buildroot}"
cp -a "%{qedr_tree}" "%{buildroot}/usr"
cd "%{buildroot}/usr"
mv lib lib64
mv share/zsh/vendor-completions share/zsh/site-functions
# rpm finds the dependencies of executable files only.
chmod 755 lib64/qedr-rs/libqedr_rs.so lib64/qedr-rs/libqedr_emu.so

%preun
# An upgrade keeps the provider at the same path, so it stays enabled.
if [ "$1" -eq 0 ]; then
    "$RPM_INSTALL_PREFIX/bin/qedr-rs" disable
fi

%files
/usr/bin/qedr-rs
/usr/lib64/qedr-rs
/usr/share/bash-completion/completions/qedr-rs
/usr/share/fish/vendor_completions.d/qedr-rs.fish
/usr/share/zsh/site-functions/_qedr-rs
%doc /usr/share/doc/qedr-rs
%doc /usr/share/man/man1/qedr-rs*.1.gz
