#!/bin/sh
# Adds Kit Agency's partials to a GitLab Community Edition, or takes them out again.
# It checks everything before it writes, replaces none of GitLab's files, and adds one line to one of them.
set -eu

usage() {
  cat <<'USAGE'
Usage: install.sh install --console-url URL --bot USERNAME [--root FOLDER]
       install.sh check [--root FOLDER]
       install.sh uninstall [--root FOLDER]

FOLDER is GitLab's Rails application: by default /opt/gitlab/embedded/service/gitlab-rails.
USAGE
}
fail() { printf 'install.sh: %s\n' "$1" >&2; exit 2; }

MARK='Kit Agency overlay'
PANE_LINE="  = render_if_exists \"kit_agency/guarded\", part: \"transcripts\", merge_request: @merge_request"
source=$(cd "$(dirname "$0")/views" && pwd)
root=/opt/gitlab/embedded/service/gitlab-rails console='' bot=''

case ${1:-} in
  install | check | uninstall) verb=$1; shift ;;
  -h | --help) usage; exit 0 ;;
  *) usage >&2; exit 2 ;;
esac
while [ $# -gt 0 ]; do
  [ $# -gt 1 ] || fail "$1 needs a value"
  case $1 in
    --root) root=$2 ;;
    --console-url) console=${2%/} ;;
    --bot) bot=${2#@} ;;
    *) fail "unknown option $1" ;;
  esac
  shift 2
done

views=$root/app/views
hook=$views/shared/issuable/_sidebar_weight.html.haml
pane=$views/projects/merge_requests/_reports_tab_pane.html.haml
if ! [ -f "$root/VERSION" ] || ! [ -d "$views" ]; then fail "$root is not GitLab's Rails application: name it with --root"; fi

check() {
  version=$(tr -d '[:space:]' <"$root/VERSION")
  if [ -d "$root/ee" ] || [ "${version%-ee}" != "$version" ]; then
    fail "this is Enterprise Edition, which has a partial of its own in the overlay's place"
  fi
  case $version in
    19.[1-7].*) ;;
    *) fail "the overlay is for GitLab 19.1 to 19.7, and this is $version" ;;
  esac
  grep -qs "render_if_exists .shared/issuable/sidebar_weight., issuable_sidebar:" "$views/shared/issuable/_sidebar.html.haml" ||
    fail "the sidebar in $views/shared/issuable does not have the place that the overlay uses"
  if [ -e "$hook" ] && ! grep -q "$MARK" "$hook"; then fail "$hook exists and is not the overlay's"; fi
}

# The pane must be a single block that ends with a newline, so that an indented line after it lands inside.
pane_fits() {
  [ -f "$pane" ] && head -n 1 "$pane" | grep -q 'tabs/pane.* do$' && grep -q '^  #js-reports-tab' "$pane" &&
    [ "$(grep -c '^[^ ]' "$pane")" = 1 ] && [ -z "$(tail -c 1 "$pane")" ]
}
pane_patched() { grep -qsxF "$PANE_LINE" "$pane"; }

# Renames a whole file into place, so that a running GitLab never reads half of one.
put() {
  if [ -e "$1" ]; then cp -p "$1" "$1.kit-new"; fi
  cat >"$1.kit-new"
  mv "$1.kit-new" "$1"
}

umask 022
case $verb in
  check)
    check
    if [ -e "$hook" ]; then state=installed; else state='not installed'; fi
    if pane_patched; then tab='has the transcripts'; elif pane_fits; then tab='can take the transcripts'; else tab='cannot be used'; fi
    echo "GitLab $version fits. The overlay is $state. The Reports tab $tab."
    exit 0
    ;;
  install)
    check
    # Both go into Ruby strings, so they are held to characters that mean nothing there.
    case $console in *[!A-Za-z0-9:/._~-]*) console='' ;; http://?* | https://?*) ;; *) console='' ;; esac
    [ -n "$console" ] || fail "--console-url must be the console's address with no token, such as https://kit.example.com"
    case $bot in '' | *[!A-Za-z0-9._-]*) fail "--bot must be the username of the account that the workers use" ;; esac
    mkdir -p "$views/kit_agency"
    for file in "$source"/kit_agency/*.haml; do
      sed "s|@CONSOLE_URL@|$console|; s|@BOT@|$bot|" "$file" | put "$views/kit_agency/${file##*/}"
    done
    put "$hook" <"$source/shared/issuable/${hook##*/}"
    if pane_patched; then :; elif pane_fits; then
      { cat "$pane"; printf '%s\n' "$PANE_LINE"; } | put "$pane"
    else
      echo "This GitLab has no Reports tab that the overlay knows, so the transcripts are in the sidebar alone."
    fi
    echo "Installed."
    ;;
  uninstall) # works on any version, since GitLab may have been upgraded since
    if pane_patched; then grep -vxF "$PANE_LINE" "$pane" | put "$pane"; fi
    if grep -qs "$MARK" "$hook"; then rm "$hook"; fi
    for file in "$source"/kit_agency/*.haml; do rm -f "$views/kit_agency/${file##*/}"; done
    if [ -d "$views/kit_agency" ]; then rmdir "$views/kit_agency"; fi
    echo "Removed."
    ;;
esac
echo "Restart GitLab's web server for it to take effect: gitlab-ctl restart puma"
