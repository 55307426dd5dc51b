#!/usr/bin/env bash
# Puts the programs of the test cluster into the folder given. Debian's packages are only unpacked, so no daemon starts.
set -euo pipefail
tools=$1
mkdir -p "$tools"
checksum=$(sha256sum <"$0")
cd "$tools"

# Whatever another version of this script installed is stale, and so are the images built from it.
if [ "$(cat install.sha256 2>/dev/null)" != "$checksum" ]; then
  rm -rf ./*.done images
  echo "$checksum" >install.sha256
fi

if [ ! -e conda.done ]; then
  command -v micromamba >/dev/null || { echo "The test cluster needs micromamba, to install from conda-forge." >&2; exit 1; }
  rm -rf conda
  micromamba create --quiet --yes --prefix "$tools/conda" --override-channels --channel conda-forge \
    kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 etcd kubernetes-helm runc cni-plugins coredns buildah \
    docker-compose
  touch conda.done
fi

# Usage: install_for_image DIRECTORY PREFIX_IN_IMAGE PACKAGE...
install_for_image() {
  [ ! -e "$1.done" ] || return 0
  rm -rf "$1"
  micromamba create --quiet --yes --prefix "$tools/$1" --relocate-prefix "$2" --always-copy \
    --override-channels --channel conda-forge "${@:3}"
  touch "$1.done"
}

# These replace the contents of the official images, which cannot be pulled without a registry.
install_for_image postgres /opt/postgres postgresql=16
install_for_image python /usr/local python=3.15 pip
install_for_image node /usr/local nodejs=26

if [ ! -e debian.done ]; then
  apt-get update -qq || true # one unreachable source must not stop the download from the others
  mkdir -p debs
  (cd debs && apt-get download -qq containerd iptables libip4tc2 libip6tc2 libxtables12 libnftnl11 libmnl0 \
    libnetfilter-conntrack3 libnfnetlink0 nftables libnftables1 libjansson4 conntrack catatonit netavark debootstrap busybox-static \
    podman conmon aardvark-dns libsubid4 libgpgme11 libassuan0 libdevmapper1.02.1 golang-github-containers-common prometheus)
  for package in debs/*.deb; do dpkg -x "$package" debian; done
  rm -r debs
  touch debian.done
fi

# The unpacked iptables must be told where its libraries are.
mkdir -p bin
libraries=$tools/debian/usr/lib/$(uname -m)-linux-gnu
for name in {iptables,ip6tables}{,-save,-restore} nft conntrack; do
  printf '#!/bin/sh\nLD_LIBRARY_PATH=%q XTABLES_LIBDIR=%q exec %q "$@"\n' \
    "$libraries" "$libraries/xtables" "$tools/debian/usr/sbin/${name/tables/tables-nft}" >"bin/$name"
  chmod +x "bin/$name"
done

# Image builds have no network, so their base already holds every Debian package that the Dockerfiles ask for.
if [ ! -e base.done ]; then
  rm -rf base
  DEBOOTSTRAP_DIR=$tools/debian/usr/share/debootstrap unshare --mount debian/usr/sbin/debootstrap --variant=minbase \
    --include=git,ca-certificates,patchelf,tini,bubblewrap,curl,procps,ripgrep,build-essential,jq,unzip,xz-utils \
    trixie base >debootstrap.log
  rm -rf base/var/cache/apt/archives/*.deb base/var/lib/apt/lists/* base/usr/share/{doc,man,locale}/*
  rm base/usr/local/man # a symlink, where conda-forge's packages have a directory
  : >base/etc/resolv.conf
  touch base.done
fi
