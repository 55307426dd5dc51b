# Renders a partial with Haml. What Rails and GitLab would supply is stood in for from the JSON on stdin.
require "haml"
require "json"
require "logger"

GIVEN = JSON.parse($stdin.read, symbolize_names: true)
Label = Struct.new(:title)
MergeRequest = Struct.new(:labels, :notes, :merged?, :iid, :target_project_id)
Rails = Struct.new(:logger).new(Logger.new($stderr))

User = Struct.new(:id) do
  def self.find_by_username(name) = (new(1) if name == "kit-bot")
end

Notes = Struct.new(:rows) do
  def where(author_id:) = Notes.new(rows.select { |row| row[:author_id] == author_id })
  def reorder(_column) = self
  def limit(count) = Notes.new(rows.first(count))
  def pluck(column) = rows.map { |row| row[column] }
end

class Object
  def html_safe? = false
end

class Rendered < String
  def html_safe? = true
  def to_s = self
end

class View
  attr_reader :local_assigns

  def initialize(local_assigns)
    @local_assigns = local_assigns
    labels = GIVEN[:labels].map { |title| Label.new(title) }
    @merge_request = MergeRequest.new(labels, GIVEN[:notes] && Notes.new(GIVEN[:notes]), GIVEN[:merged], 12, 7)
  end

  def path(name) = File.join(GIVEN[:views], File.dirname(name), "_#{File.basename(name)}.html.haml")
  def render_if_exists(name, **locals) = (render(name, **locals) if File.exist?(path(name)))

  def render(name, **locals, &block)
    template = Haml::Template.new(path(name), escape_html: true, use_html_safe: true)
    inner = block && -> { Rendered.new(block.call) }
    Rendered.new(template.render(View.new(locals), locals, &inner))
  end
end

puts View.new({}).render(GIVEN[:partial], issuable_sidebar: { type: GIVEN[:type] })
