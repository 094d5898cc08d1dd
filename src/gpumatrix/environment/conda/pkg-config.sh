#!/bin/sh
# Added by gpumatrix. The pinned compilers cannot use the system's libraries, so those are offered only to the system's.
real=$(readlink -f "$0").bin
case ${CC:-${CXX:-$FC}} in
  /usr/* | /bin/* | */wrappers/at/usr/*)  # the last is that of --coverage
    folders=${PKG_CONFIG_LIBDIR-$("$real" --variable pc_path pkg-config)}
    if [ "${folders%%:*}" -ef "${real%/bin/*}/lib/pkgconfig" ]; then  # and not the folders of a cross build
      for part in "lib/$(uname -m)-linux-gnu" lib64 lib share; do
        folders=$folders:/usr/local/$part/pkgconfig:/usr/$part/pkgconfig
      done
      export PKG_CONFIG_LIBDIR="$folders"
    fi ;;
esac
exec "$real" "$@"
